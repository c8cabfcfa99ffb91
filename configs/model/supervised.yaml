# Your own nn.Module and loss: model.network._target_=MODULE.CLASS.
kind: supervised
network:
  _target_: ???
criterion:
  _target_: torch.nn.CrossEntropyLoss
