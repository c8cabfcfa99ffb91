# @package _global_
# The pointer-generator describes restaurants from their facts (E2E).
defaults:
  - override /model: copynet
  - override /data: e2e

model:
  decoder: pointer
  dropout: 0.1
  search: {beam_size: 5, length_penalty: 1.0, max_length: 80}
  lowercase_bleu: true
monitor: {metric: val/loss, mode: min}
optimizer: {lr: 6.0e-3, betas: [0.9, 0.98], weight_decay: 0.05}
trainer: {max_steps: 3000, val_check_interval: 1000, gradient_clip_val: 1.0, precision: auto}
