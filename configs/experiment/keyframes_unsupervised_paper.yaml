# @package _global_
# The unsupervised SUM-FCN of Rochan et al. 2018: reconstruction plus diversity.
defaults:
  - keyframes_paper
  - _self_
model:
  losses: {cross_entropy: 0.0, reconstruction: 1.0, diversity: 1.0}
monitor: {metric: val/coverage, mode: min}
