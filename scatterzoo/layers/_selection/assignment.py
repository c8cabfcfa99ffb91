"""The soft assignment of ``n`` frames to the ``k`` places of a selection."""

import torch
from torch import Tensor

from scatterzoo.layers._checks import working_dtype
from scatterzoo.layers._modes import without_autocast

# Up to this many places, a matrix product beats a scatter, whose cost does not grow with k.
_FEW_PLACES = 64


def chosen_positions(passed: Tensor, k: int) -> Tensor:
    """Where the running count ``[B, n]`` of chosen frames reaches 1 to ``k``."""
    length_at_count = passed.new_zeros(passed.shape[0], k + 1).scatter_add(
        1, passed, torch.ones_like(passed)
    )
    return length_at_count[:, :k].cumsum(-1)


def nearest_place(indices: Tensor, passed: Tensor) -> Tensor:
    """For each position, the place of the nearest chosen frame (the earlier one on a tie)."""
    before, after = (passed - 1).clamp(min=0), passed.clamp(max=indices.shape[-1] - 1)
    position = torch.arange(passed.shape[-1], device=passed.device)
    return before.where(2 * position <= indices.gather(1, before) + indices.gather(1, after), after)


def assign(
    features: Tensor, weights: Tensor, place: Tensor, k: int, valid: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each place's sum of ``weight * (frame - mean)``, ``[B, k, D]``, and the mean, ``[B, 1, D]``.

    Measuring frames from their mean keeps an offset that they all share out of the gradient.
    """
    batch, n, width = features.shape
    features = features.to(working_dtype(features.dtype))
    weights = weights.to(features.dtype)
    if valid is None:
        even = torch.full_like(weights, 1 / n)
    else:
        features, weights = features.where(valid.unsqueeze(-1), 0), weights.where(valid, 0)
        even = valid.to(weights.dtype) / valid.sum(-1, keepdim=True)

    with without_autocast(features):
        if k <= min(width, _FEW_PLACES):
            table = weights.new_zeros(batch, k, n).scatter(
                1, place.unsqueeze(1), weights.unsqueeze(1)
            )
            sums, mean = (torch.cat([table, even.unsqueeze(1)], 1) @ features).split([k, 1], 1)
        else:
            mean = even.unsqueeze(1) @ features
            index = place.unsqueeze(-1).expand_as(features)
            sums = features.new_zeros(batch, k, width).scatter_add(
                1, index, weights.unsqueeze(-1) * features
            )
    totals = weights.new_zeros(batch, k).scatter_add(1, place, weights)
    return sums - totals.unsqueeze(-1) * mean, mean
