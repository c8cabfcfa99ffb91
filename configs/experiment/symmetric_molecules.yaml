# @package _global_
# Energies of your own molecules: data.train=FILE in extended XYZ.
defaults:
  - override /model: symmetric_energy
  - override /data: molecules
monitor: {metric: val/mae, mode: min}
optimizer: {lr: 5.0e-3, weight_decay: 0.1}
scheduler: {warmup: 0.03}
trainer: {max_steps: 5000, val_check_interval: 250}
