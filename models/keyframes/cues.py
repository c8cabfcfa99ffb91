"""What a step's place in its video says, whatever the video shows.

A few dozen videos are too few to learn from raw features what sets a frame apart from its
neighbours. These cues state it outright. Nothing here is trained.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from scatterzoo.gradflow import allow
from scatterzoo.layers import gather_nd

_RADIUS = 256  # Steps on either side that a step is compared with, which keeps the cost linear.
_RIVALS = 1024
_ROWS = 256
_LAGS = (-4, -2, -1, 1, 2, 4)
_BANDWIDTHS = (0.25, 0.5, 1.0)  # In units of the video's mean distance.
_FAR = 2.0
_WAVES = 4
_EDGE = 10.0  # Steps over which the cues for the opening and the ending fade.

SIMILARITY_CUES = 3 + len(_LAGS) + 2 * len(_BANDWIDTHS)
POSITION_CUES = _WAVES + 2


class _Block(NamedTuple):
    """Cosine distances from a run of steps to all that any of them can reach."""

    rows: Tensor  # [R]
    columns: Tensor  # [N]
    distances: Tensor  # [R, N]
    beyond: Tensor  # [R, N], True where the two steps are out of each other's reach

    @classmethod
    def at(cls, start: int, unit: Tensor, radius: int) -> "_Block":
        own = slice(start, start + _ROWS)
        near = slice(max(start - radius, 0), start + _ROWS + radius)
        steps = torch.arange(len(unit), dtype=torch.int32, device=unit.device)
        beyond = (steps[own, None] - steps[near]).abs_() > radius
        distances = (unit[own] @ unit[near].T).neg_().add_(1).relu_().masked_fill_(beyond, 0)
        return cls(steps[own], steps[near], distances, beyond)

    def statistics(self) -> Tensor:
        """``[8, R]``: the mean and spread of each row, and the distance at each lag."""
        count = len(self.columns) - self.beyond.sum(1)
        mean = self.distances.sum(1) / count
        spread = (self.distances.norm(dim=1) ** 2 / count - mean**2).relu().sqrt()
        places = self.rows[:, None] - self.columns[0] + self.rows.new_tensor(_LAGS)
        lagged = gather_nd(self.distances, places[..., None], batch_dims=1, out_of_range="clamp")
        return torch.stack([mean, spread, *(2 * lagged.T).sqrt()])

    def nearest_of_better(self, rank: Tensor) -> Tensor:
        """``[R]``: the distance to the nearest step of lower ``rank``."""
        better = rank[self.columns] < rank[self.rows, None]
        return self.distances.where(better & ~self.beyond, _FAR).amin(1)


def similarity_cues(features: Tensor) -> Tensor:
    """``[T, D]`` to ``[T, 15]``, each column standardised over the video.

    The columns: the features' length; the mean and spread of the cosine distances to nearby steps;
    the distance at each lag; and for each bandwidth, the density of look-alikes and the distance
    to the nearest step of higher density (Rodriguez and Laio's density peaks).
    """
    unit = F.normalize(features, dim=-1)
    blocks = [_Block.at(start, unit, _RADIUS) for start in range(0, len(unit), _ROWS)]
    mean, spread, *lagged = torch.cat([block.statistics() for block in blocks], 1)
    scale = mean.mean().clamp(min=1e-4)
    for block in blocks:
        block.distances.div_(scale).masked_fill_(block.beyond, _FAR)

    densities, separations = [], []
    for width in _BANDWIDTHS:
        density = torch.cat([(width - b.distances).relu_().sum(1) for b in blocks]) / width
        # Copies of one frame must not all be peaks, so level densities are ranked by time.
        rank = (density * 1024).round().argsort(descending=True, stable=True).argsort()
        densities.append(density.clamp(min=1).log())
        separations.append(torch.cat([block.nearest_of_better(rank) for block in blocks]))

    length = features.norm(dim=-1).clamp(min=1e-6).log()
    cues = torch.stack([length, mean / scale, spread / scale, *lagged, *densities, *separations], 1)
    return (cues - cues.mean(0)) / cues.std(0, correction=0).clamp(min=1e-2)


def distinctness(features: Tensor, scores: Tensor) -> Tensor:
    """``[T]``: the log of each step's cosine distance to its nearest rival with a higher score.

    Added to the scores, it keeps a step's look-alikes from being chosen along with it. Rivals are
    those within 1,024 steps. It depends on the scores' order alone, so it has no gradient.
    """
    unit = F.normalize(features, dim=-1)
    with allow():
        rank = scores.argsort(descending=True, stable=True).argsort()
    blocks = (_Block.at(start, unit, _RIVALS) for start in range(0, len(unit), _ROWS))
    return (
        torch.cat([block.nearest_of_better(rank) for block in blocks]).clamp(max=1) + 0.01
    ).log()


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
