# 7,101 small organic molecules with their atomisation energies in kcal/mol.
kind: molecules
folds: 5
val_share: 0.05
batch_size: 64
