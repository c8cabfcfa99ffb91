overrides: [experiment=symmetric_portfolio, "data.prices={here}/symmetric_covariance.csv", data.horizon=5, data.portfolios=5, "data.assets=[2,3]", model.node_width=4, model.pair_width=4, data.batch_size=4, data.eval_batch_size=4]
inputs: !random [60, 4]
