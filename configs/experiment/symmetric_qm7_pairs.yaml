# @package _global_
# Energies of the QM7 molecules from nothing but each pair's elements and distance.
defaults:
  - symmetric_qm7
model: {node_width: 32, basis: 72}
data: {surroundings: false, cutoff: 5.0}
optimizer: {lr: 1.2e-2, betas: [0.9, 0.99], weight_decay: 0.01}
trainer: {max_steps: 12000, val_check_interval: 1000}
