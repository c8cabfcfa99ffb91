kind: baskets
kinds: 20
examples: 1000
batch_size: 32
