# Daily prices, split by time.
kind: prices
batch_size: 16
eval_batch_size: 64
