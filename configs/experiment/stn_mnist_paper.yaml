# @package _global_
# The ST-CNN and the schedule of Jaderberg et al. 2015 on distorted MNIST. Takes hours on a CPU.
defaults:
  - override /model: stn_cnn
  - override /data: mnist
  - override /optimizer: sgd
  - override /scheduler: step

data: {batch_size: 256, wobble: 0.0}
monitor: {metric: val/error, mode: min}
optimizer: {lr: 0.01}
scheduler: {every: 50000, factor: 0.1}
trainer: {max_steps: 150000, val_check_interval: 5000}
