# @package _global_
# Learn a hidden pair function through d'Wd with one fixed d. Offline.
defaults:
  - override /model: symmetric
  - override /data: hidden_pairs
monitor: {metric: val/mae, mode: min}
optimizer: {lr: 2.0e-2, betas: [0.9, 0.99]}
trainer: {max_steps: 2000, val_check_interval: 500}
