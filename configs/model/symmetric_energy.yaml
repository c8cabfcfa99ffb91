# A molecule's energy as the sum of a matrix of atoms and pairs.
kind: symmetric_energy
