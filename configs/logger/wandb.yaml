# Weights & Biases. Needs `pip install wandb`.
_target_: pytorch_lightning.loggers.WandbLogger
project: scatterzoo
name: ${name}
save_dir: ${run_dir}
offline: false
