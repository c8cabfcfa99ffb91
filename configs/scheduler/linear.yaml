# A linear rise, a plateau, then a linear fall.
name: linear
warmup: 0.05  # share of the steps
hold: 0.0     # share of the steps
floor: 0.0    # last rate, as a share of the highest
