# @package _global_
# A plain fully connected network on distorted MNIST, to show how hard each distortion is.
defaults:
  - override /model: plain_fcn
  - override /data: mnist
  - override /scheduler: linear

data: {batch_size: 256}
monitor: {metric: val/error, mode: min}
optimizer: {lr: 2.0e-3}
trainer: {max_steps: 11000, val_check_interval: 4000, precision: auto}
