# Your own nn.Module: model.network._target_=MODULE.CLASS.
kind: supervised
network:
  _target_: ???
