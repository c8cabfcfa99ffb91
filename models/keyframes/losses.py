"""The selector's losses. ``valid [B, T]`` is False at padding, and every loss is a scalar."""

import torch
from torch import Tensor
from torch.nn import functional as F

from scatterzoo.gradflow import allow
from scatterzoo.layers import scatter


def class_weighted(logits: Tensor, keyframes: Tensor, valid: Tensor) -> Tensor:
    """The paper's cross-entropy on ``[B, 2, T]``: each class counts equally, however rare."""
    classes = torch.stack([1 - keyframes, keyframes], 1) * valid.unsqueeze(1)
    counts = classes.sum((0, 2))
    totals = -(classes * logits.log_softmax(1)).sum((0, 2))
    return (totals / counts.clamp(min=1)).mean()


def regression(scores: Tensor, importance: Tensor, valid: Tensor) -> Tensor:
    """Squared error against standardised importance, ignoring each video's mean score."""
    errors = _centred(scores, valid) - standardized(importance, valid)
    return _mean(errors.square(), valid).mean()


def reconstruction(rebuilt: Tensor, features: Tensor, mask: Tensor) -> Tensor:
    """The mean squared distance between the chosen frames' features and their reconstructions."""
    errors = (rebuilt - features).square().sum(-1)
    return ((mask * errors).sum(1) / mask.sum(1)).mean()


def diversity(rebuilt: Tensor, mask: Tensor) -> Tensor:
    """The mean cosine between different chosen frames, from ``|sum u|^2 = sum_ij u_i.u_j``."""
    unit, count = F.normalize(rebuilt, dim=-1), mask.sum(1)
    total = (mask.unsqueeze(1) @ unit).square().sum((1, 2))
    selves = (mask.square() * unit.square().sum(-1)).sum(1)
    return ((total - selves) / (count * (count - 1)).clamp(min=1)).mean()


def coverage(features: Tensor, mask: Tensor) -> Tensor:
    """The mean cosine distance from each step of ``features [T, D]`` to its nearest keyframe.

    ``mask [T]`` holds zeros and ones. Read as independent chances of being chosen, it gives an
    expected distance that is linear in each entry. So the slope for a step is exact: the distance
    with that step chosen, less the distance without it. With no keyframe the distance is 2.
    """
    unit = F.normalize(features, dim=-1)
    distances = (1 - unit @ unit.T).clamp_(min=0)  # [T, T]
    with allow():
        hard = mask.detach()
    chosen = hard.nonzero().squeeze(1)
    best, nearest = distances[chosen].min(0)
    others = F.pad(distances[chosen], (0, 0, 0, 1), value=2.0)
    second = others.topk(2, dim=0, largest=False).values[1]
    gain_if_added = (best - distances).clamp_(min=0).sum(1)
    loss_if_dropped = scatter(second - best, chosen[nearest], dim_size=len(mask))
    slopes = -(gain_if_added + loss_if_dropped)  # Each step has one of the two.
    return (best.sum() + (mask - hard) @ slopes) / len(mask)


def standardized(values: Tensor, valid: Tensor) -> Tensor:
    """Each row of ``[B, T]`` at mean 0 and deviation 1.

    Scores go through this before a hard choice. The choice ignores their scale, so nothing else
    would stop them from growing until the temperature meant nothing.
    """
    centred = _centred(values, valid)
    return centred * (_mean(centred.square(), valid) + 1e-8).rsqrt()


def _mean(values: Tensor, valid: Tensor) -> Tensor:
    return (values * valid).sum(1, keepdim=True) / valid.sum(1, keepdim=True)


def _centred(values: Tensor, valid: Tensor) -> Tensor:
    return values - _mean(values, valid)
