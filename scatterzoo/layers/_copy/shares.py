"""How a step's probability is split between the vocabulary and the source positions."""

from math import inf

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from scatterzoo.layers._checks import working_dtype


def log_shares(
    vocab_logits: Tensor,  # [..., V]
    copy_logits: Tensor,  # [..., S], -inf at padding
    gate_logits: Tensor | None,  # [...]
) -> tuple[Tensor, Tensor]:
    """Log-probabilities of generating each word and of copying each position: one distribution."""
    dtype = working_dtype(torch.promote_types(vocab_logits.dtype, copy_logits.dtype))
    vocab_logits, copy_logits = vocab_logits.to(dtype), copy_logits.to(dtype)
    if gate_logits is None:
        both = torch.cat([vocab_logits, copy_logits], -1).log_softmax(-1)
        generated, copied = both.split([vocab_logits.shape[-1], copy_logits.shape[-1]], -1)
        return generated, copied
    no_source = copy_logits.isneginf().all(-1, keepdim=True)
    gate = gate_logits.to(dtype).unsqueeze(-1).masked_fill(no_source, inf)
    generated = vocab_logits.log_softmax(-1) + logsigmoid(gate)
    copied = copy_logits.masked_fill(no_source, 0).log_softmax(-1) + logsigmoid(-gate)
    return generated, copied


def without_padding(
    copy_logits: Tensor, source_ids: Tensor, source_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Give padding the logit -inf and the id 0, whatever it held."""
    if source_mask is None:
        return copy_logits, source_ids.long()
    return copy_logits.where(source_mask.unsqueeze(1), -inf), source_ids.long() * source_mask
