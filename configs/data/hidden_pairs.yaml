# Generated matrices whose entries are a hidden function of each pair's features.
kind: hidden_pairs
sizes: [4, 12]   # the fewest and the most nodes
density: 1.0     # the share of pairs that are listed
directions: 0    # random d for each training matrix, besides the fixed one
examples: 500    # for validation, and for the test
batch_size: 64
