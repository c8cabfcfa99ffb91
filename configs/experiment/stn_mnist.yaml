# @package _global_
# Spatial transformer on distorted MNIST: data.distortion=r|rts|p|e|tc.
defaults:
  - override /model: stn
  - override /data: mnist
  - override /scheduler: linear

data: {batch_size: 256, wobble: 0.8}
monitor: {metric: val/nll, mode: min}
optimizer: {lr: 8.0e-3, weight_decay: 0.05}
scheduler: {warmup: 0.1}
trainer: {max_steps: 12000, val_check_interval: 1000, precision: auto}
