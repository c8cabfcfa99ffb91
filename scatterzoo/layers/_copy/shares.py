"""How a step's probability is split between the vocabulary and the source positions."""

from math import inf, log

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from scatterzoo.layers._modes import is_eager


def log_shares(
    vocab_logits: Tensor,  # [..., V]
    copy_logits: Tensor,  # [..., S], -inf at padding
    gate_logits: Tensor | None,  # [...]
) -> tuple[Tensor, Tensor]:
    """Log-probabilities of generating each word and of copying each position: one distribution."""
    if gate_logits is None:
        both = torch.cat([vocab_logits, copy_logits], -1).log_softmax(-1)
        generated, copied = both.split([vocab_logits.shape[-1], copy_logits.shape[-1]], -1)
        return generated, copied
    gate, attention = gate_and_attention(gate_logits, copy_logits)
    return vocab_logits.log_softmax(-1) + logsigmoid(gate), attention + logsigmoid(-gate)


def gate_and_attention(gate_logits: Tensor, copy_logits: Tensor) -> tuple[Tensor, Tensor]:
    """The gate ``[..., 1]``, fully open where there is no source, and the log of the attention."""
    gate = gate_logits.unsqueeze(-1)
    if is_eager(gate) and gate.is_cpu and copy_logits.shape[-1] > 0:
        attention = copy_logits.log_softmax(-1)
        if not attention[..., 0].isnan().any():  # A row with no source would be all NaN.
            return gate, attention
    no_source = copy_logits.isneginf().all(-1, keepdim=True)
    return gate.masked_fill(no_source, inf), copy_logits.masked_fill(no_source, 0).log_softmax(-1)


def exp_(x: Tensor) -> Tensor:
    """``x.exp_()`` by way of ``exp2``, which stays fast on CPU where it underflows."""
    return x.mul_(1 / log(2)).exp2_()
