# MLflow, at $MLFLOW_TRACKING_URI or else in the run's folder. Needs `pip install mlflow`.
_target_: pytorch_lightning.loggers.MLFlowLogger
experiment_name: scatterzoo
run_name: ${name}
# The run's config and report show this, so give a password in MLFLOW_TRACKING_PASSWORD instead.
tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,sqlite:///${run_dir}/mlflow.db}
