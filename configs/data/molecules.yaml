# Your own molecules: an extended XYZ file, or a folder of them.
kind: molecules
train: ???
batch_size: 64
