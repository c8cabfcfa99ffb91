# A molecule's energy as the sum of a matrix of atoms and pairs.
kind: symmetric_energy
node_width: 64
pair_width: 32
basis: 32        # bumps that encode a distance
components: 192  # of an atom's surroundings that the network sees
huber: 0.05      # errors beyond this share of their first size count linearly; null: squared
