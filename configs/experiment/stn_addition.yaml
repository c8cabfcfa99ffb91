# @package _global_
# Add two distorted MNIST digits, with two spatial transformers in parallel.
defaults:
  - stn_mnist

model: {per_channel: true}
data: {digits: 2, wobble: 0.0}
trainer: {max_steps: 12000, val_check_interval: 3000}
