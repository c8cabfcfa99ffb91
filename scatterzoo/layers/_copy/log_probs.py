"""The whole distribution over the extended vocabulary."""

from math import inf

from torch import Tensor
from torch.nn.functional import pad

from scatterzoo.layers._copy.shares import log_shares, without_padding


def copy_log_probs(
    vocab_logits: Tensor,
    copy_logits: Tensor,
    source_ids: Tensor,
    extended_size: int,
    *,
    gate_logits: Tensor | None = None,
    source_mask: Tensor | None = None,
) -> Tensor:
    copy_logits, source_ids = without_padding(copy_logits, source_ids, source_mask)
    generated, copied = log_shares(vocab_logits, copy_logits, gate_logits)
    ids = source_ids.unsqueeze(1).expand(copied.shape)
    generated = pad(generated, (0, extended_size - generated.shape[-1]), value=-inf)
    peak = generated.detach().scatter_reduce(-1, ids, copied.detach(), "amax")
    impossible = peak.isneginf()
    shift = peak.masked_fill(impossible, 0)
    total = (generated - shift).exp().scatter_add(-1, ids, (copied - shift.gather(-1, ids)).exp())
    return total.masked_fill(impossible, 1).log() + peak
