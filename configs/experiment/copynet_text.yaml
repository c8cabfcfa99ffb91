# @package _global_
# CopyNet on your own pairs of texts: data.train=FILE data.source=COLUMN data.target=COLUMN.
defaults:
  - override /model: copynet
  - override /data: text

monitor: {metric: val/loss, mode: min}
optimizer: {lr: 5.0e-3, betas: [0.9, 0.98]}
# Enough for a few thousand short pairs. Raise max_steps for more.
trainer: {max_steps: 1000, val_check_interval: 200, gradient_clip_val: 1.0}
