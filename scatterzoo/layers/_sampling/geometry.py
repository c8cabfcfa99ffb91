"""Matrix transforms as coordinates for `sample`.

Every transform maps output pixels to input pixels, in the tensor's own axis order. Inside this
module a set of points is a list of D planes that broadcast to [B, 1, *out], so a regular grid is
never written out. Matrices act by broadcasting, not by `matmul`, which autocast and TF32 would
round to a pixel or worse.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scatterzoo.layers._sampling.arguments import (
    as_lengths,
    as_real,
    batches_differ,
    common_precision,
)

Size = int | Sequence[int]
Planes = Sequence[Tensor]


def affine_coords(matrix: Tensor, size: Size) -> Tensor:
    """Where each output pixel `p` reads from: `matrix @ [*p, 1]`.

    matrix [B, D, D + 1] or [D, D + 1] -> coords [B or 1, *size, D].
    """
    matrix = as_matrix(matrix, square=False)
    grid = pixel_grid(as_lengths("size", size, matrix.shape[2] - 1), matrix)
    return apply_affine(matrix, grid).movedim(1, -1)


def projective_coords(matrix: Tensor, size: Size) -> Tensor:
    """Where each output pixel `p` reads from: `matrix @ [*p, 1]`, divided by its last entry.

    matrix [B, D + 1, D + 1] or [D + 1, D + 1] -> coords [B or 1, *size, D].
    """
    matrix = as_matrix(matrix, square=True)
    grid = pixel_grid(as_lengths("size", size, matrix.shape[2] - 1), matrix)
    return apply_projective(matrix, grid).movedim(1, -1)


def similarity_matrix(
    input_size: Size,
    output_size: Size | None = None,
    *,
    angle: float | Tensor = 0.0,
    scale: float | Tensor = 1.0,
    shift: Sequence[float] | Tensor = (0.0, 0.0),
) -> Tensor:
    """The matrix [B or 1, 2, 3], for `affine_coords`, that turns, enlarges and moves a picture.

    The arguments say what happens to the picture. With their defaults its centre lands on the
    output's centre at its own size.

    Args:
        input_size: (height, width) of the picture.
        output_size: (height, width) of the output, by default the same.
        angle: Radians anticlockwise about the centre, a number or [B].
        scale: Magnification, a number or [B].
        shift: Output pixels (down, right), [2] or [B, 2].
    """
    source = as_lengths("input_size", input_size, 2)
    target = source if output_size is None else as_lengths("output_size", output_size, 2)
    if isinstance(scale, int | float) and scale == 0:
        raise ValueError("scale must not be 0. It is the magnification: 1 keeps the size.")
    given = [value for value in (angle, scale, shift) if isinstance(value, Tensor)]
    like = given[0].new_empty((), dtype=common_precision(*given)) if given else torch.empty(())
    turn, zoom, move = (
        as_real(name, value, like).to(common_precision(like))
        for name, value in (("angle", angle), ("scale", scale), ("shift", shift))
    )
    batches = [shape[0] for shape in (turn.shape, zoom.shape, move.shape[:-1]) if shape]
    if (
        max(turn.ndim, zoom.ndim, move.ndim - 1) > 1
        or move.shape[-1:] != (2,)
        or batches_differ(batches)
    ):
        raise ValueError(
            "angle and scale must be numbers or [B], and shift [2] or [B, 2], with one B; got "
            f"{list(turn.shape)}, {list(zoom.shape)} and {list(move.shape)}."
        )
    cos, sin = turn.cos() / zoom, turn.sin() / zoom
    row, column = move[..., 0] + (target[0] - 1) / 2, move[..., 1] + (target[1] - 1) / 2
    entries = [
        *(cos, sin, (source[0] - 1) / 2 - cos * row - sin * column),
        *(-sin, cos, (source[1] - 1) / 2 + sin * row - cos * column),
    ]
    return torch.stack(torch.broadcast_tensors(*entries), dim=-1).reshape(-1, 2, 3)


def off_image_share(coords: Tensor, size: Size) -> Tensor:
    """The share of each example's points that lie outside an image: [B, *out, D] -> [B].

    Such points read the fill value and pass no gradient to their coordinates, so a transform whose
    share nears 1 has stopped learning. Points that are not finite count as outside.
    """
    coords = as_real("coords", coords).detach()
    if coords.ndim < 2:
        raise ValueError(f"coords must be [B, *out, D], got {list(coords.shape)}.")
    inside = torch.ones_like(coords[..., 0], dtype=torch.bool)
    for plane, length in zip(
        coords.unbind(-1), as_lengths("size", size, coords.shape[-1]), strict=True
    ):
        inside = inside & (plane >= -0.5) & (plane <= length - 0.5)
    return (~inside)[..., None].flatten(1).float().mean(1)


def pixel_grid(size: Sequence[int], like: Tensor) -> list[Tensor]:
    """The planes of every pixel's own position."""
    return [
        torch.arange(length, dtype=like.dtype, device=like.device).reshape(
            1, 1, *(length if other == axis else 1 for other in range(len(size)))
        )
        for axis, length in enumerate(size)
    ]


def compose(outer: Tensor, inner: Tensor) -> Tensor:
    """`outer @ inner` for small matrices, at full precision whatever the settings."""
    return (outer.unsqueeze(-1) * inner.unsqueeze(-3)).sum(-2)


def apply_affine(matrix: Tensor, planes: Planes) -> Tensor:
    """matrix [B, R, D + 1] -> [B, R, *out]."""
    *columns, result = matrix.reshape(*matrix.shape, *[1] * (planes[0].ndim - 2)).unbind(2)
    for column, plane in zip(columns, planes, strict=True):
        result = result + column * plane
    return result


def apply_projective(matrix: Tensor, planes: Planes) -> Tensor:
    """matrix [B, D + 1, D + 1] -> [B, D, *out]."""
    depth = apply_affine(matrix[:, -1:], planes)
    # A point on the horizon goes far away, to read the boundary, instead of to infinity.
    depth = torch.where(depth == 0, torch.finfo(depth.dtype).eps, depth)
    return apply_affine(matrix[:, :-1], planes) * depth.reciprocal()


def as_matrix(value: Any, square: bool) -> Tensor:
    """A projective (square) or affine matrix, with a batch axis, in float32 or better."""
    matrix = as_real("matrix", value)
    if (
        matrix.ndim not in (2, 3)
        or matrix.shape[-1] < 2
        or matrix.shape[-1] - matrix.shape[-2] != (0 if square else 1)
    ):
        rule = (
            "[B, D + 1, D + 1], so [B, 3, 3] for images. A [B, 2, 3] matrix is affine"
            if square
            else "[B, D, D + 1], so [B, 2, 3] for images. A [B, 3, 3] matrix is projective"
        )
        raise ValueError(f"matrix of shape {list(matrix.shape)} must be {rule}.")
    return (matrix if matrix.ndim == 3 else matrix[None]).to(common_precision(matrix))
