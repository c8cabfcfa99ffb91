"""Scatter and gather.

``axis`` and ``nd`` hold the public functions. They check their arguments, turn the indices into
``groups.Groups`` and hand over to ``reductions``, which is plain differentiable PyTorch and defines
every result. ``fused`` has faster backward passes for ordinary eager autograd.
"""
