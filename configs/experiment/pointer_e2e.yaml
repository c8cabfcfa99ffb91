# @package _global_
# The pointer-generator describes restaurants from their facts (E2E).
defaults:
  - override /model: copynet
  - override /data: e2e

model:
  decoder: pointer
  coverage_from: 0
  coverage_weight: 0.1
  # Wider beams lose validation BLEU, with or without a coverage penalty.
  search: {beam_size: 2, length_penalty: 1.0, max_length: 80}
  lowercase_bleu: true
monitor: {metric: val/loss, mode: min}
optimizer: {lr: 6.0e-3, betas: [0.9, 0.98], weight_decay: 0.05}
trainer: {max_steps: 4500, val_check_interval: 1500, gradient_clip_val: 1.0, precision: auto}
