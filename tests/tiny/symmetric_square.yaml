overrides: [model=symmetric, model.positive_definite=square, model.node_width=4, model.pair_width=4, "data.sizes=[2,5]", data.density=0.7, data.examples=7, data.batch_size=4, data.eval_batch_size=4]
inputs:
  features: !random [2, 2, 3]
  pairs: [[0, 1], [2, 1]]
  nodes: !random [2, 3, 1]
