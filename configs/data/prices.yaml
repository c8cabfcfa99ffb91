# Daily prices, split by time.
kind: prices
prices: null      # a table of prices; null: 20 US stocks from 1990 to 2022
test: null        # another table to test on; null: the last part of prices
test_from: null   # a date or a year; null: the last quarter of the rows, from a new year if long
val_from: null    # the same; null: the last fifth of what comes before the test
horizon: 21       # rows that a forecast covers
assets: [8, 32]   # a training step draws between this few and this many
portfolios: 100   # random ones for each window
decimal: null     # point or comma; null: worked out from the file
day_first: null   # whether 01/02/2024 is in February; null: worked out from the file
max_assets: 2000
batch_size: 16
eval_batch_size: 64
