# @package _global_
# CopyNet on your own pairs of texts: data.train=FILE data.source=COLUMN data.target=COLUMN.
defaults:
  - override /model: copynet
  - override /data: text

model:
  dropout: 0.3
  label_smoothing: 0.1
  # By probability alone, an unsure model's best output is the empty one.
  search: {length_penalty: 1.0}
data: {word_dropout: 0.1}
# Exact match with partial credit, which also tells weights apart where no output is ever exact.
monitor: {metric: val/soft_match, mode: max}
ema_decay: 0.999
optimizer: {lr: 6.0e-3, betas: [0.9, 0.98], weight_decay: 0.1}
auto_steps: 800
trainer: {val_check_interval: auto, gradient_clip_val: 1.0}
