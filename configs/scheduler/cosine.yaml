# A linear rise, then half a cosine. With warmup near 0.25 this is the one-cycle schedule.
name: cosine
warmup: 0.05  # share of the steps
floor: 0.0    # last rate, as a share of the highest
