# Generated matrices whose entries are a hidden function of each pair's features.
kind: hidden_pairs
batch_size: 64
