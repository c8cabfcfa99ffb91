# @package _global_
# Learn people's importance scores on one of TVSum's five folds.
defaults:
  - override /model: keyframes
  - override /data: videos
model:
  inputs: {content: 16, position: true}
  network:
    widths: [32, 32, 32]
    depths: [2, 2, 2]
    skips: [2, 1, 0]
    upsample: learned
    dropout: 0.1
  suppress: 0.0
  losses: {regression: 1.0, coverage: 0.0}
monitor: {metric: val/kendall_tau, mode: max}
optimizer: {lr: 1.5e-3, weight_decay: 0.1}
trainer: {max_steps: 150, val_check_interval: 75}
