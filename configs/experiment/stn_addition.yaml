# @package _global_
# Add two distorted MNIST digits, with two spatial transformers in parallel.
defaults:
  - stn_mnist

model: {per_channel: true}
data: {digits: 2, wobble: 0.0, batch_size: 192}
trainer: {max_steps: 2500, val_check_interval: 500}
