# A positive definite covariance forecast for any number of assets.
kind: symmetric_covariance
node_width: 32
pair_width: 16
freedom: 0.2       # how far a pair's mix of correlation estimates moves from their plain mean
min_variance: 1.0  # weight of the minimum-variance portfolio's log variance, beside QLIKE
