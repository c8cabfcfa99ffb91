"""What a step's place in its video says, whatever the video shows.

A few dozen videos are too few to learn from raw features what sets a frame apart from its
neighbours. These cues state it outright. Nothing here is trained.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

_RADIUS = 256  # Steps on either side that a step is compared with, which keeps the cost linear.
_LAGS = (-4, -2, -1, 1, 2, 4)
_BANDWIDTHS = (0.25, 0.5, 1.0)  # In units of the video's mean distance.
_FAR = 2.0
_WAVES = 4
_EDGE = 10.0  # Steps over which the cues for the opening and the ending fade.

SIMILARITY_CUES = 3 + len(_LAGS) + 2 * len(_BANDWIDTHS)
POSITION_CUES = _WAVES + 2


def similarity_cues(features: Tensor) -> Tensor:
    """``[T, D]`` to ``[T, 15]``, each column standardised over the video.

    The columns: the features' length; the mean and spread of the cosine distances to nearby steps;
    the distance at each lag; and for each bandwidth, the density of look-alikes and the distance
    to the nearest step of higher density (Rodriguez and Laio's density peaks).
    """
    unit, count = F.normalize(features, dim=-1), len(features)
    steps = torch.arange(count, device=features.device)
    blocks = []  # Distances from a block of steps to those in reach, and which are in reach.
    for start in range(0, count, _RADIUS):
        rows, near = (
            slice(start, start + _RADIUS),
            slice(max(start - _RADIUS, 0), start + 2 * _RADIUS),
        )
        reach = (steps[rows, None] - steps[near]).abs() <= _RADIUS
        blocks.append((rows, near, (1 - unit[rows] @ unit[near].T).clamp_(min=0), reach))

    def mean_over_reach(power: int) -> Tensor:
        return torch.cat([(d**power * reach).sum(1) / reach.sum(1) for *_, d, reach in blocks])

    mean = mean_over_reach(1)
    spread = (mean_over_reach(2) - mean**2).clamp(min=0).sqrt()
    scale = mean.mean().clamp(min=1e-4)
    lagged = [(unit - unit[(steps + lag).clamp(0, count - 1)]).norm(dim=-1) for lag in _LAGS]
    for *_, distances, reach in blocks:
        distances.div_(scale).masked_fill_(~reach, _FAR)

    densities, separations = [], []
    for width in _BANDWIDTHS:
        density = torch.cat([(width - d).clamp_(min=0).sum(1) for _, _, d, _ in blocks]) / width
        # Copies of one frame must not all be peaks, so level densities are ranked by time.
        rank = (density * 1024).round().argsort(descending=True, stable=True).argsort()
        nearest = [
            d.where(rank[near] < rank[rows, None], _FAR).amin(1) for rows, near, d, _ in blocks
        ]
        densities.append(density.clamp(min=1).log())
        separations.append(torch.cat(nearest))

    length = features.norm(dim=-1).clamp(min=1e-6).log()
    cues = torch.stack([length, mean / scale, spread / scale, *lagged, *densities, *separations], 1)
    return (cues - cues.mean(0)) / cues.std(0, correction=0).clamp(min=1e-2)


def position_cues(features: Tensor) -> Tensor:
    """``[T, D]`` to ``[T, 6]``: slow cosines over the video, and nearness to its two ends."""
    steps = torch.arange(len(features), device=features.device, dtype=features.dtype)
    phase = torch.pi * (steps + 0.5) / len(features)
    waves = [torch.cos(k * phase) for k in range(1, _WAVES + 1)]
    ends = torch.exp(-steps / _EDGE)
    return torch.stack([*waves, ends, ends.flip(0)], 1)


def content(features: Tensor) -> Tensor:
    """Each step's difference from the video's mean. The square root tames large activations."""
    unit = F.normalize(features.sign() * features.abs().sqrt(), dim=-1)
    return (unit - unit.mean(0)) * features.shape[-1] ** 0.5
