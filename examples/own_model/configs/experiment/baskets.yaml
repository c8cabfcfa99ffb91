# @package _global_
# Learn the prices of items from the totals of baskets.
defaults:
  - override /model: basket_pricer
  - override /data: baskets

monitor: {metric: val/mae, mode: min}
optimizer: {lr: 0.02}
trainer: {max_steps: 300, val_check_interval: 100}
