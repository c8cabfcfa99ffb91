# @package _global_
# Spatial transformer on your own images, a folder a class: data.train=DIR.
defaults:
  - override /model: stn
  - override /data: image_folder
  - override /scheduler: linear

model:
  localiser: shrink16 dense128 dense64
  classifier: fold2 same32x3 same64x3 pool2 same64x3 pool2 dense128
  view: 32
  zoom: 1.0
  dropout: 0.2
  localiser_rate: 0.03
monitor: {metric: val/nll, mode: min}
optimizer: {lr: 4.0e-3, weight_decay: 0.05}
scheduler: {warmup: 0.1}
trainer: {max_steps: 2000, val_check_interval: 200, precision: auto}
