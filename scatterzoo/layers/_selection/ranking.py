"""The hard choice, and the two scores on either side of it."""

from math import inf

import torch
from torch import Tensor


def comparable(scores: Tensor, valid: Tensor | None) -> Tensor:
    """Make infinite scores finite, so that padding alone is -inf and ranks below everything."""
    largest = torch.finfo(scores.dtype).max
    scores = scores.clamp(-largest, largest)
    return scores if valid is None else scores.where(valid, -inf)


def edges(scores: Tensor, k: int | Tensor) -> tuple[Tensor, Tensor]:
    """Each row's ``k``-th and ``k + 1``-th largest score, as ``[..., 1]``.

    Where ``k`` is 0 or ``n`` only one of them exists, and it is returned twice.
    """
    n = scores.shape[-1]
    if not isinstance(k, Tensor):
        best = scores.topk(min(k + 1, n), sorted=False).values
        lowest = best.topk(2 if 0 < k < n else 1, largest=False).values
        return lowest[..., -1:], lowest[..., :1]
    ranked = scores.sort(descending=True).values
    k = k.expand(*scores.shape[:-1], 1)
    return ranked.gather(-1, (k - 1).clamp(min=0)), ranked.gather(-1, k.clamp(max=n - 1))


def hard_choice(scores: Tensor, k: int | Tensor, valid: Tensor | None) -> Tensor:
    """True at each row's ``k`` largest scores. Equal scores go to the earlier position."""
    scores = comparable(scores.detach().nan_to_num(), valid)
    last_in, _ = edges(scores, k)
    above, level = scores > last_in, scores == last_in
    places_left = k - above.sum(-1, keepdim=True)
    return above | (level & (level.cumsum(-1) <= places_left))
