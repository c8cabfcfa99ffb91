# @package _global_
# CopyNet on the paper's rules task at full size.
defaults:
  - override /model: copynet
  - override /data: rules

model:
  dropout: 0.0
  search: {beam_size: 1}
  metrics: []
monitor: {metric: val/loss, mode: min}
optimizer: {lr: 1.0e-2, betas: [0.9, 0.98]}
trainer: {max_steps: 1200, val_check_interval: 400, gradient_clip_val: 1.0, precision: auto}
