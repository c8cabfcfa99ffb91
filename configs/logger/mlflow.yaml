# MLflow, at $MLFLOW_TRACKING_URI or else in the run's folder. Needs `pip install mlflow`.
_target_: pytorch_lightning.loggers.MLFlowLogger
experiment_name: scatterzoo
run_name: ${name}
save_dir: ${run_dir}/mlflow
