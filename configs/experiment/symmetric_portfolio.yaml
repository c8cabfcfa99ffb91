# @package _global_
# Forecast next month's covariance from daily prices: data.prices=FILE.
defaults:
  - override /model: symmetric_covariance
  - override /data: prices
monitor: {metric: val/objective, mode: min}
average: 0.98
optimizer: {lr: 2.0e-3, weight_decay: 0.1}
trainer: {max_steps: 800, val_check_interval: 100, gradient_clip_val: 1.0}
