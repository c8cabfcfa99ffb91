# One CUDA device, in mixed precision.
defaults:
  - default

accelerator: cuda
precision: auto
