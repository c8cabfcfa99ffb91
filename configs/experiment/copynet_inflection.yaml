# @package _global_
# CopyNet inflects words (SIGMORPHON 2018); choose data.language= and data.size=.
defaults:
  - override /model: copynet
  - override /data: inflection

model:
  dropout: 0.3
  metrics: []
monitor: {metric: val/exact_match, mode: max}
optimizer: {lr: 8.0e-3, betas: [0.9, 0.98], weight_decay: 0.1}
trainer: {max_steps: 2400, val_check_interval: 800, gradient_clip_val: 1.0}
