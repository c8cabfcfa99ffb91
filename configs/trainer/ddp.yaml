# Two processes: on two GPUs if there are any, else on the CPU.
defaults:
  - default

devices: 2
strategy: ddp_find_unused_parameters_true
