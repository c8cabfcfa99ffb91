"""Reading and writing tensors at fractional positions, and the warps built on that."""
