# One SLURM job for each run of a sweep, with one task for each GPU. Needs the `slurm` extra.
defaults:
  - submitit_slurm

nodes: ${trainer.num_nodes}
tasks_per_node: ${trainer.devices}
gpus_per_node: ${trainer.devices}
cpus_per_task: 8
mem_gb: 32
timeout_min: 240
max_num_timeout: 10  # a job that runs out of time is queued again, and resumes
