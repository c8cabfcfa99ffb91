# @package _global_
# Spatial transformer on distorted MNIST: data.distortion=r|rts|p|e|tc.
defaults:
  - override /model: stn
  - override /data: mnist
  - override /scheduler: linear

monitor: {metric: val/nll, mode: min}
optimizer: {lr: 8.0e-3, weight_decay: 0.05}
scheduler: {warmup: 0.1}
trainer: {max_steps: 20000, val_check_interval: 5000, precision: auto}
