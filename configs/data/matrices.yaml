# Your own matrices: a table with a row for each pair, or an NPZ file.
kind: matrices
train: ???
