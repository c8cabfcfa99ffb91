# 7,101 small organic molecules with their atomisation energies in kcal/mol.
kind: molecules
train: null         # null: QM7
val: null           # null: held out of train
test: null
folds: 5
fold: 0             # with no test file, the part of train that is the test split
val_share: 0.05     # of the rest
target: energy      # the property on each comment line
elements: null      # null: those of train
cutoff: 4.5         # angstrom; atoms further apart form no pair
surroundings: true  # false: the network sees only a pair's elements and distance
max_atoms: 100000
batch_size: 64
