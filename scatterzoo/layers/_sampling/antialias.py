"""Blur an image as much as a warp is about to shrink it."""

import math

import torch
from torch import Tensor

from scatterzoo.layers._sampling.arguments import is_eager, without_autocast
from scatterzoo.layers._sampling.stencil import fold_index


def prefilter(x: Tensor, coords: Tensor, boundary: str) -> Tensor:
    """Blur each axis of each example with a tent as wide as the step between its samples.

    x [B, C, *size], finite coords [B, *out, D] with D output axes -> [B, C, *size]. A step of one
    pixel or less leaves the axis as it is. The width is a differentiable function of `coords`.
    """
    if x.numel() == 0 or coords.numel() == 0:
        return x
    for dim, width in enumerate(_step_lengths(coords.to(x.dtype)).unbind(1), start=2):
        x = _blur(
            x, dim, width.clamp(max=x.shape[dim]), "wrap" if boundary == "wrap" else "reflect"
        )
    return x


def _step_lengths(coords: Tensor) -> Tensor:
    """[B, D]: how far along each input axis one output pixel reaches, and at least 1.

    That is the norm of a row of the warp's Jacobian. Its geometric mean over the output is taken,
    so that the far side of a perspective view does not decide for the whole image.
    """
    planes = coords.movedim(-1, 1)  # [B, D, *out]
    dims = [dim for dim in range(2, planes.ndim) if planes.shape[dim] > 1]
    squared = planes.new_zeros(*planes.shape[:2], *[1] * (planes.ndim - 2))
    for dim in dims:
        step = planes.diff(dim=dim)
        for other in dims:
            if other != dim:
                step = step.narrow(other, 0, step.shape[other] - 1)
        squared = squared + step.square()
    return (squared.clamp(min=1).log().flatten(2).mean(2) / 2).exp()


def _blur(x: Tensor, dim: int, width: Tensor, boundary: str) -> Tensor:
    batch, length = x.shape[0], x.shape[dim]
    # The tent is zero from `width` on, so any radius that covers it gives the same result.
    radius = math.ceil(width.detach().max().item()) - 1 if is_eager(x) else length - 1
    if radius == 0:
        return x
    offsets = torch.arange(-radius, radius + 1, device=x.device)
    tent = (width[:, None] - offsets.abs()).relu()
    tent = tent / tent.sum(1, keepdim=True)  # [B, 2 radius + 1]
    index = fold_index(torch.arange(-radius, length + radius, device=x.device), length, boundary)
    lines = x.index_select(dim, index).movedim(dim, -1)
    with without_autocast(x):
        blurred = torch.nn.functional.conv2d(
            lines.reshape(1, batch, -1, len(index)), tent[:, None, None], groups=batch
        )
    return blurred.reshape(*lines.shape[:-1], length).movedim(-1, dim)
