# @package _global_
# Spatial transformer on generated digits, offline, in about half a minute.
defaults:
  - override /model: stn
  - override /data: drawn_digits
  - override /scheduler: linear

monitor: {metric: val/nll, mode: min}
optimizer: {lr: 8.0e-3, weight_decay: 0.05}
scheduler: {warmup: 0.1}
trainer: {max_steps: 500, val_check_interval: 100, precision: auto}
