# @package _global_
# The rules task with the network, optimizer, batch and beam of Gu et al.
defaults:
  - override /model: copynet
  - override /data: rules
  - override /optimizer: adam
  - override /scheduler: constant

model:
  encoder: gru
  cursor: false
  embedding_size: 150
  encoder_size: 600
  hidden_size: 300
  dropout: 0.0
  search: {beam_size: 10}
  metrics: []
data: {batch_size: 20}
# The clipping and the length of training are this project's choice.
monitor: {metric: val/loss, mode: min, patience: 3}
trainer: {max_steps: 24000, val_check_interval: 1000, gradient_clip_val: 1.0}
