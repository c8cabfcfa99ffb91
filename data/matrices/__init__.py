"""Data for the symmetric-matrix models: lists of pairs, molecules and prices."""
