# Your own molecules: an extended XYZ file, or a folder of them.
kind: molecules
train: ???
val: null           # null: held out of train
test: null
folds: 10
fold: 0             # with no test file, the part of train that is the test split
val_share: 0.10     # of the rest
target: energy      # the property on each comment line
elements: null      # null: those of train
cutoff: 4.5         # angstrom; atoms further apart form no pair
surroundings: true  # false: the network sees only a pair's elements and distance
max_atoms: 100000
batch_size: 64
