# @package _global_
# Learn to choose frames that cover a video, without labels, on TVSum or your own videos.
defaults:
  - override /model: keyframes
  - override /data: videos
data: {val_share: 0.2}
monitor: {metric: val/coverage, mode: min}
optimizer: {lr: 3.0e-3, weight_decay: 0.05}
trainer: {max_steps: 400, val_check_interval: 100, gradient_clip_val: 0.05}
