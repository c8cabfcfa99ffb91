"""Layers that index, scatter, sample, select and copy, with true gradients. Needs torch alone."""

from scatterzoo.layers._copy import copy_log_probs, copy_nll
from scatterzoo.layers._scatter.axis import (
    scatter,
    scatter_argmax,
    scatter_argmin,
    scatter_log_softmax,
    scatter_softmax,
)
from scatterzoo.layers._scatter.nd import gather_nd, scatter_nd, scatter_nd_update

__all__ = [
    "copy_log_probs",
    "copy_nll",
    "gather_nd",
    "scatter",
    "scatter_argmax",
    "scatter_argmin",
    "scatter_log_softmax",
    "scatter_nd",
    "scatter_nd_update",
    "scatter_softmax",
]
