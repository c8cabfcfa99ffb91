"""The general path: interpolation as an explicit gather and a weighted sum.

It is made of ordinary differentiable operations, so it serves every number of dimensions, order
and boundary, under every autograd transform. K is the number of taps on one axis (1, 2 or 4)
and N the number of points.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

KEYS_A = -0.75


def nearest(position: Tensor) -> Tensor:
    """Round halves up. `floor(position + 0.5)` would round 0.49999997 up too."""
    return (2 * position).floor_().mul_(0.5).ceil_()


def fold_index(index: Tensor, length: int, boundary: str) -> Tensor:
    """Bring any integer index into `[0, length)`."""
    if boundary == "wrap":
        return index % length
    if boundary == "reflect":  # d c b a | a b c d | d c b a
        index = index % (2 * length)
        return torch.minimum(index, 2 * length - 1 - index)
    return index.clamp(0, length - 1)


class Stencil:
    """The elements of one axis that each of the finite `position` [..., N] touches.

    Attributes:
        index: [..., K, N], within the axis.
        inside: [..., K, N], False at taps beyond a constant boundary. None for other boundaries.
        fraction: [..., N], how far each point is past the element before it.
    """

    def __init__(self, position: Tensor, length: int, order: int, boundary: str) -> None:
        if not position.is_floating_point():
            order, whole = 0, position
        else:
            position = nearest(position) if order == 0 else position
            whole = position.detach().floor()
        # At order 0 this is zero, and gives the position a zero gradient, not a missing one.
        self.order, self.fraction = order, position - whole
        offsets = torch.arange(-(order // 2), order + 1 - order // 2, device=position.device)
        index = whole.long().unsqueeze(-2) + offsets[:, None]
        self.index = fold_index(index, length, boundary)
        self.inside = self.index == index if boundary == "constant" else None

    def weights(self, shape: Sequence[int]) -> list[Tensor]:
        """The K taps' weights, with the points laid out in `shape`."""
        t = self.fraction.reshape(shape)
        if self.order == 0:
            return [1 + t]
        s = 1 - t
        if self.order == 1:
            return [s, t]
        # Keys' kernel at distances 1 + t, t, 1 - t and 2 - t.
        both = KEYS_A * t * s
        before, after, ease = both * s, both * t, t * t * (3 - 2 * t)
        return [before, 1 - ease - after, ease - before, after]

    def blend(self, taps: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """The weighted sum of the K taps' values, with the points laid out in `shape`."""
        if self.order == 1:  # exact on flat ground, and its slope is a difference of neighbours
            return torch.lerp(taps[0], taps[1], self.fraction.reshape(shape))
        weights = self.weights(shape)
        result = taps[0] * weights[0]
        for tap, weight in zip(taps[1:], weights[1:], strict=True):
            result = torch.addcmul(result, tap, weight)
        return result


def pull(
    x: Tensor, coords: Tensor, order: int, boundary: str, fill: float | Tensor = 0.0
) -> Tensor:
    """x [B, C, *size], coords [B, *out, D] -> [B, C, *out]."""
    batch, channels, *size = x.shape
    count = math.prod(coords.shape[1:-1])
    axes, index, inside = _footprint(coords, size, order, boundary)
    taps = x.flatten(2).gather(2, index.expand(-1, channels, -1))
    if inside is not None:
        taps = torch.where(inside, taps, fill[..., None] if isinstance(fill, Tensor) else fill)
    taps = taps.reshape(batch, channels, *(axis.order + 1 for axis in axes), count)
    for axis in axes:
        taps = axis.blend(taps.unbind(2), (batch, *[1] * (taps.ndim - 3), count))
    return taps.reshape(batch, channels, *coords.shape[1:-1])


def push(values: Tensor, coords: Tensor, size: Sequence[int], order: int, boundary: str) -> Tensor:
    """values [B, C, *out], coords [B, *out, D] -> [B, C, *size]: `pull`, transposed."""
    batch, channels = values.shape[:2]
    count = math.prod(coords.shape[1:-1])
    axes, index, inside = _footprint(coords, size, order, boundary)
    taps = values.reshape(batch, channels, count)
    for axis in reversed(axes):
        weights = axis.weights((batch, *[1] * (taps.ndim - 2), count))
        taps = taps.unsqueeze(2) * torch.stack(weights, dim=2)
    taps = taps.flatten(2)
    if inside is not None:
        taps = torch.where(inside, taps, 0.0)
    canvas = taps.new_zeros(batch, channels, math.prod(size))
    return canvas.scatter_add(2, index.expand(-1, channels, -1), taps).unflatten(2, size)


def _footprint(
    coords: Tensor, size: Sequence[int], order: int, boundary: str
) -> tuple[list[Stencil], Tensor, Tensor | None]:
    """Each axis's stencil, then all taps' flat indices and their mask, [B, 1, K**D * N]."""
    points = coords.reshape(coords.shape[0], math.prod(coords.shape[1:-1]), len(size))
    axes = [
        Stencil(position, length, order, boundary)
        for position, length in zip(points.unbind(-1), size, strict=True)
    ]
    index, inside = axes[0].index, axes[0].inside
    for axis, length in zip(axes[1:], size[1:], strict=True):
        index = (index[:, :, None] * length + axis.index[:, None]).flatten(1, 2)
        if inside is not None and axis.inside is not None:
            inside = (inside[:, :, None] & axis.inside[:, None]).flatten(1, 2)
    return axes, index.flatten(1)[:, None], None if inside is None else inside.flatten(1)[:, None]
