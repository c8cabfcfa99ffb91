# @package _global_
# Your own nn.Module on your own Dataset: model.network._target_=CLASS data.train._target_=CLASS.
defaults:
  - override /model: supervised
  - override /data: datasets

monitor: {metric: val/loss, mode: min}
trainer: {max_epochs: 10}
