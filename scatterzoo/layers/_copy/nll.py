"""The loss of the targets."""

from math import inf

import torch
from torch import Tensor
from torch.nn.functional import linear

from scatterzoo.layers._copy.shares import log_shares, without_padding


def copy_nll(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    copy_logits: Tensor,
    source_ids: Tensor,
    targets: Tensor,
    *,
    gate_logits: Tensor | None = None,
    source_mask: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    copy_logits, source_ids = without_padding(copy_logits, source_ids, source_mask)
    generated, copied = log_shares(linear(hidden, weight, bias), copy_logits, gate_logits)
    targets = targets.long().unsqueeze(-1)
    word = targets.clamp(0, len(weight) - 1)
    routes = torch.cat([generated.gather(-1, word), copied], -1)
    leads_there = torch.cat([word == targets, source_ids.unsqueeze(1) == targets], -1)
    counted = targets != ignore_index
    losses = -routes.where(leads_there, -inf).where(counted, 0).logsumexp(-1) * counted[..., 0]
    if losses.isinf().any():
        raise ValueError("targets holds a word that can be neither generated nor copied.")
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / counted.sum().clamp(min=1)
