# @package _global_
# SUM-FCN at the size and with the settings of Rochan et al. 2018, on GoogLeNet features.
defaults:
  - override /model: keyframes
  - override /data: videos
  - override /optimizer: sgd
  - override /scheduler: constant
model:
  inputs: {raw: true, similarity: false}
  network:
    widths: [1024, 1024, 1024, 2048, 2048]
    depths: [2, 2, 3, 3, 3]
    pointwise: 4096
    skips: [4]
    upsample: learned
    norm: batch
    pointwise_dropout: 0.5
  resample: 320
  suppress: 0.0
  losses: {cross_entropy: 1.0, coverage: 0.0}
data: {backbone: googlenet, image_size: 224, batch_size: 5, window: 43200}
monitor: {metric: val/kendall_tau, mode: max}
optimizer: {lr: 1.0e-3, momentum: 0.9}
trainer: {max_steps: 800, val_check_interval: 40}
