# One network for every pair's entry, trained through d'Wd.
kind: symmetric
node_width: 32
pair_width: 64
diagonal: auto           # learned, zero, or auto: zero if the data says nothing about the diagonal
positive_definite: none  # dominant: by a large diagonal, stays sparse; square: W = A A
max_dense_size: 5000     # the most nodes with positive_definite=square
huber: null              # errors beyond this share of their first size count linearly; null: squared
