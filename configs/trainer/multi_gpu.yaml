# Every CUDA device of each node, in mixed precision.
defaults:
  - default

accelerator: cuda
devices: -1
strategy: ddp_find_unused_parameters_true
precision: auto
