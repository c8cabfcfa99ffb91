# Two processes: on CUDA if there is any, else on the CPU.
defaults:
  - default

devices: 2
strategy: ddp_find_unused_parameters_true
