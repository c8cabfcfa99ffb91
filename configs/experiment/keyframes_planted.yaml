# @package _global_
# Find the 8 of 320 generated frames that decide a label, from the label's loss alone.
defaults:
  - override /model: keyframes_planted
  - override /data: planted
monitor: {metric: val/loss, mode: min}
optimizer: {lr: 2.0e-3}
trainer: {max_steps: 250, val_check_interval: 50, gradient_clip_val: 1.0}
