# keyframes.h5 holds made-up features and labels, from write_features in tests/keyframes/conftest.py.
overrides:
  - experiment=keyframes_tvsum
  - data.train={here}/keyframes.h5
  - data.window=30
  - data.eval_batch_size=2
  - model.inputs.content=3
  - model.network.widths=[4,4,4]
  - model.network.pointwise=4
  - model.network.decoder=4
  - model.losses.coverage=1
  - model.suppress=1
  - model.network.upsample=linear
  - model.choice.method=gumbel
inputs: !random [2, 41, 16]
