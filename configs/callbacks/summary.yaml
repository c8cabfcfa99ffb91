# Print the model's layers before training.
summary:
  _target_: pytorch_lightning.callbacks.ModelSummary
  max_depth: 2
