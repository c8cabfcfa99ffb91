# A positive definite covariance forecast for any number of assets.
kind: symmetric_covariance
