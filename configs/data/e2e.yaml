# E2E: a restaurant's facts to a description of it.
kind: e2e
batch_size: 64
