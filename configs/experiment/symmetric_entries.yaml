# @package _global_
# The same function through nine d a matrix, which pins its entries down. Offline.
defaults:
  - symmetric
data: {directions: 8}
