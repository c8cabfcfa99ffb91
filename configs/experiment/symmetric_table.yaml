# @package _global_
# Learn your own matrices from a table of pairs or an NPZ file: data.train=FILE.
defaults:
  - override /model: symmetric
  - override /data: matrices
monitor: {metric: val/mae, mode: min}
optimizer: {lr: 1.0e-2, betas: [0.9, 0.99], weight_decay: 0.05}
trainer: {max_steps: 4000, val_check_interval: 200}
