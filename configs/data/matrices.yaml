# Your own matrices: a table with a row for each pair, or an NPZ file.
kind: matrices
train: ???
val: null          # null: held out of train
test: null
folds: 10          # with no test file, the test split is one of this many parts of train
fold: 0
val_share: 0.1     # of the rest
columns: {matrix: matrix, i: i, j: j, entry: entry, form: form, d_i: d_i, d_j: d_j}
features: null     # the columns to learn from; null: all the others
decimal: null      # point or comma; null: worked out from the file
directions: 8      # random d for each training matrix, where its entries are known
max_size: 1000000  # nodes in a matrix
batch_size: 32
