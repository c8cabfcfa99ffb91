"""The output layer of a decoder that may generate a word or copy it from its source."""

from scatterzoo.layers._copy.log_probs import copy_log_probs
from scatterzoo.layers._copy.nll import copy_nll

__all__ = ["copy_log_probs", "copy_nll"]
