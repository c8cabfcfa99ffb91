# The CPU, even if there is a GPU.
defaults:
  - default

accelerator: cpu
