overrides: [model=symmetric, model.node_width=4, model.pair_width=4, "data.sizes=[2,5]", data.examples=7, data.directions=2, data.batch_size=4, data.eval_batch_size=4]
inputs:
  features: !random [2, 6, 3]
  nodes: !random [2, 4, 1]
  d: [1, -2, 3, 0.5]
