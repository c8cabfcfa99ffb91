"""The distortions of Jaderberg et al. 2015, appendix A, drawn afresh for each batch.

Each is a map from the pixels of a canvas to those of a 28x28 digit, so a digit is sampled once.
"""

import functools
import math
from typing import Literal

import torch
from torch import Generator, Tensor

from scatterzoo import layers

Distortion = Literal["none", "r", "rts", "p", "e", "tc"]

DIGIT = 28
CANVAS: dict[Distortion, int] = {"none": 28, "r": 28, "rts": 42, "p": 28, "e": 28, "tc": 60}

_CENTRE = (DIGIT - 1) / 2
_PIECES, _PIECE = 6, 6  # the clutter of `tc`: how many squares, and their side
_WOBBLE_SPACING = 8  # pixels between the points that `wobble` moves


def distort(
    digits: Tensor, distortion: Distortion, generator: Generator, wobble: float = 0.0
) -> Tensor:
    """digits [B, 1, 28, 28] -> [B, 1, S, S]. ``wobble`` bends them by that many pixels more."""
    count, side = len(digits), CANVAS[distortion]
    coords = _MAPS[distortion](count, generator)
    if wobble:
        bends = _bends(side)
        moves = wobble * torch.randn(count, 2, len(bends), generator=generator)
        coords = coords + (moves @ bends).unflatten(2, (side, side)).movedim(1, -1)
    return layers.sample(digits, coords)


def add_clutter(images: Tensor, pool: Tensor, generator: Generator) -> Tensor:
    """Add six 6x6 pieces of digits from pool [N, 28, 28] (bytes) to each of images [B, 1, S, S]."""
    shape = (len(images), _PIECES, 1)
    square = torch.cartesian_prod(torch.arange(_PIECE), torch.arange(_PIECE))  # [36, 2]

    def squares(owners: Tensor, side: int) -> Tensor:
        corners = torch.randint(side - _PIECE + 1, (*shape, 2), generator=generator)
        return torch.cat(
            [owners[..., None].expand(*shape[:2], len(square), 1), corners + square], -1
        )

    donors = torch.randint(len(pool), shape, generator=generator)
    pieces = layers.gather_nd(pool, squares(donors, DIGIT)) / 255  # [B, 6, 36]
    places = squares(torch.arange(len(images))[:, None, None], images.shape[-1])
    cluttered = layers.scatter_nd_update(images[:, 0], places, pieces, reduce="sum")
    return cluttered.clamp_(max=1)[:, None]


def _unchanged(count: int, generator: Generator) -> Tensor:
    return layers.affine_coords(torch.eye(2, 3), DIGIT).expand(count, -1, -1, -1)


def _rotated(count: int, generator: Generator) -> Tensor:
    angle = uniform(-math.pi / 2, math.pi / 2, (count,), generator)
    return layers.affine_coords(layers.similarity_matrix(DIGIT, angle=angle), DIGIT)


def _rotated_translated_scaled(count: int, generator: Generator) -> Tensor:
    side = CANVAS["rts"]
    angle = uniform(-math.pi / 4, math.pi / 4, (count,), generator)
    scale = uniform(0.7, 1.2, (count,), generator)
    shift = uniform(-1, 1, (count, 2), generator) * (side - DIGIT * scale[:, None]) / 2
    matrix = layers.similarity_matrix(DIGIT, side, angle=angle, scale=scale, shift=shift)
    return layers.affine_coords(matrix, side)


def _projected(count: int, generator: Generator) -> Tensor:
    square = DIGIT / 2 * torch.tensor([[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]])
    corners = torch.zeros(count, 4, 2)
    while not (convex := _is_convex(corners)).all():  # A folded square is no view of the digit.
        scale = uniform(0.75, 1, (count, 1, 1), generator)
        distance = 5 * torch.randn(count, 4, 1, generator=generator)
        direction = uniform(0, 2 * math.pi, (count, 4, 1), generator)
        drawn = scale * square + distance * torch.cat([direction.cos(), direction.sin()], dim=2)
        corners = torch.where(convex[:, None, None], corners, drawn)
    matrix = layers.homography_from_corners(corners + _CENTRE, square + _CENTRE)
    return layers.projective_coords(matrix, DIGIT)


def _elastic(count: int, generator: Generator) -> Tensor:
    points = _grid(4, 3, DIGIT - 4)  # the centres of sixteen 7x7 cells
    scale = uniform(0.75, 1, (count, 1, 1), generator)
    moved = points + 1.5 * torch.randn(count, *points.shape, generator=generator)
    return layers.thin_plate_coords(points, (moved - _CENTRE) / scale + _CENTRE, DIGIT)


def _translated(count: int, generator: Generator) -> Tensor:
    side = CANVAS["tc"]
    corner = torch.randint(side - DIGIT + 1, (count, 2, 1), generator=generator)
    return layers.affine_coords(torch.cat([torch.eye(2).expand(count, 2, 2), -corner], 2), side)


_MAPS = {
    "none": _unchanged,
    "r": _rotated,
    "rts": _rotated_translated_scaled,
    "p": _projected,
    "e": _elastic,
    "tc": _translated,
}


def uniform(low: float, high: float, shape: tuple[int, ...], generator: Generator) -> Tensor:
    return low + (high - low) * torch.rand(shape, generator=generator)


def _grid(points: int, first: int, last: int) -> Tensor:
    """[points^2, 2]: a regular square grid."""
    line = torch.linspace(first, last, points)
    return torch.cartesian_prod(line, line)


@functools.cache
def _bends(side: int) -> Tensor:
    """[K, side^2]: how far each pixel follows a unit move of each point of a spline."""
    points = _grid(side // _WOBBLE_SPACING + 1, 0, side - 1)
    moves = torch.eye(len(points))[..., None].expand(-1, -1, 2)
    return layers.thin_plate_coords(points, moves, side)[..., 0].flatten(1).contiguous()


def _is_convex(corners: Tensor) -> Tensor:
    """[B, 4, 2] -> [B]: whether the outline turns the same way as the square's at every corner."""
    edge = corners.roll(-1, 1) - corners
    following = edge.roll(-1, 1)
    return (edge[..., 0] * following[..., 1] - edge[..., 1] * following[..., 0] > 1).all(1)
