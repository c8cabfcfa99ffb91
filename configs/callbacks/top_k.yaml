# Keep the checkpoints of the three best validations too.
top_k:
  _target_: pytorch_lightning.callbacks.ModelCheckpoint
  dirpath: ${run_dir}/checkpoints
  monitor: ${monitor.metric}
  mode: ${monitor.mode}
  save_top_k: 3
