# The paper's shape and losses, supervised and unsupervised at once.
overrides:
  - experiment=keyframes_paper
  - data.train={here}/keyframes.h5
  - data.batch_size=2
  - data.eval_batch_size=2
  - model.network.widths=[4,4,4,4,4]
  - model.network.pointwise=8
  - model.network.decoder=4
  - model.resample=96
  - model.losses.reconstruction=1
  - model.losses.diversity=1
inputs: !random [41, 16]
