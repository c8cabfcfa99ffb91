"""The general path: interpolation as an explicit gather and a weighted sum.

It is made of ordinary differentiable operations, so it serves every number of dimensions, order
and boundary, under every autograd transform. K is the number of taps on one axis (1, 2 or 4)
and N the number of points.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

KEYS_A = -0.75


class Stencil(NamedTuple):
    """The elements of one axis that each point touches, as [..., K, N] tensors."""

    index: Tensor  # type: ignore[assignment]
    weight: Tensor
    inside: Tensor | None  # False at taps beyond a constant boundary


def fold_index(index: Tensor, length: int, boundary: str) -> Tensor:
    """Bring any integer index into `[0, length)`."""
    if boundary == "wrap":
        return index % length
    if boundary == "reflect":  # d c b a | a b c d | d c b a
        index = index % (2 * length)
        return torch.minimum(index, 2 * length - 1 - index)
    return index.clamp(0, length - 1)


def stencil(position: Tensor, length: int, order: int, boundary: str) -> Stencil:
    """The taps of finite `position` [..., N] on an axis of `length` elements."""
    position = position.unsqueeze(-2)
    if not position.is_floating_point():
        index, weight = position.long(), torch.ones_like(position, dtype=torch.float32)
    elif order == 0:
        floor = position.floor()
        index = floor.long() + (position - floor >= 0.5)  # floor(p + 0.5) rounds 0.49999997 up
        weight = floor - floor.detach() + 1  # ones, whose gradient is zero rather than missing
    else:
        floor = position.detach().floor()
        index = floor.long() + torch.arange(order + 1, device=floor.device)[:, None] - order // 2
        t = position - floor
        weight = torch.cat([1 - t, t] if order == 1 else _cubic_weights(t), dim=-2)
    folded = fold_index(index, length, boundary)
    return Stencil(folded, weight, folded == index if boundary == "constant" else None)


def _cubic_weights(t: Tensor) -> list[Tensor]:
    """Keys' kernel at distances 1 + t, t, 1 - t and 2 - t."""
    s = 1 - t
    both = t * s
    before, after = KEYS_A * both * s, KEYS_A * both * t
    blend = t * t * (3 - 2 * t)
    return [before, 1 - blend - after, blend - before, after]


def _stencils(
    coords: Tensor, size: Sequence[int], order: int, boundary: str
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """Flat indices and their mask, [B, 1, K**D * N], and each axis's weights [B, K, N]."""
    points = coords.reshape(coords.shape[0], math.prod(coords.shape[1:-1]), len(size))
    first, *others = (
        stencil(position, length, order, boundary)
        for position, length in zip(points.unbind(-1), size, strict=True)
    )
    index, inside = first.index, first.inside
    for axis, length in zip(others, size[1:], strict=True):
        index = (index[:, :, None] * length + axis.index[:, None]).flatten(1, 2)
        if inside is not None and axis.inside is not None:
            inside = (inside[:, :, None] & axis.inside[:, None]).flatten(1, 2)
    return (
        index.flatten(1)[:, None],
        None if inside is None else inside.flatten(1)[:, None],
        [axis.weight for axis in (first, *others)],
    )


def pull(
    x: Tensor, coords: Tensor, order: int, boundary: str, fill: float | Tensor = 0.0
) -> Tensor:
    """x [B, C, *size], coords [B, *out, D] -> [B, C, *out]."""
    batch, channels, *size = x.shape
    index, inside, weights = _stencils(coords, size, order, boundary)
    taps = x.flatten(2).gather(2, index.expand(-1, channels, -1))
    if inside is not None:
        taps = torch.where(inside, taps, fill[..., None] if isinstance(fill, Tensor) else fill)
    taps = taps.reshape(batch, channels, *(w.shape[1] for w in weights), weights[0].shape[2])
    for weight in reversed(weights):
        taps = (taps * _spread(weight, taps.ndim)).sum(-2)
    return taps.reshape(batch, channels, *coords.shape[1:-1])


def push(values: Tensor, coords: Tensor, size: Sequence[int], order: int, boundary: str) -> Tensor:
    """values [B, C, *out], coords [B, *out, D] -> [B, C, *size]: `pull`, transposed."""
    batch, channels = values.shape[:2]
    index, inside, weights = _stencils(coords, size, order, boundary)
    taps = values.reshape(batch, channels, weights[0].shape[2])
    for weight in weights:
        taps = taps.unsqueeze(-2) * _spread(weight, taps.ndim + 1)
    taps = taps.flatten(2)
    if inside is not None:
        taps = torch.where(inside, taps, 0.0)
    canvas = taps.new_zeros(batch, channels, math.prod(size))
    return canvas.scatter_add(2, index.expand(-1, channels, -1), taps).unflatten(2, size)


def _spread(weight: Tensor, ndim: int) -> Tensor:
    """[B, K, N] -> [B, 1, ..., 1, K, N]."""
    return weight.reshape(weight.shape[0], *[1] * (ndim - 3), *weight.shape[1:])
