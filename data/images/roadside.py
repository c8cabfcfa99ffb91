"""What befalls a traffic sign beside a road, as changes to training images [B, C, H, W]."""

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from scatterzoo import layers
from scatterzoo.data.images.base import ImageBatch
from scatterzoo.data.images.distortions import uniform
from scatterzoo.data.images.pixels import background

# GTSRB's classes
_SYMMETRIC = ("11", "12", "13", "15", "17", "18", "22", "26", "30", "35")
_LEFT_OF = {"20": "19", "33": "34", "36": "37", "38": "39"}  # bend, turn, fork, keep right
_MIRRORED = {name: name for name in _SYMMETRIC} | _LEFT_OF | {b: a for a, b in _LEFT_OF.items()}


def roadside(batch: ImageBatch, classes: list[str], generator: Generator) -> ImageBatch:
    """Some signs mirrored, stuck over, seen from the side or in patchy light."""
    images, labels = _mirror(batch, classes, generator)
    for change, share in ((_sticker, 0.25), (_from_the_side, 0.25), (_relight, 0.5)):
        if (chosen := torch.rand(len(labels), generator=generator) < share).any():
            images[chosen] = change(images[chosen], generator)
    return batch._replace(images=images, labels=labels)


def _mirror(batch: ImageBatch, classes: list[str], generator: Generator) -> tuple[Tensor, Tensor]:
    """Images and labels, with half of those flipped whose mirror image is one of ``classes``."""
    label_of = {name: label for label, name in enumerate(classes)}
    twins = torch.tensor([label_of.get(_MIRRORED.get(name, ""), -1) for name in classes])
    twins = twins[batch.labels]
    flip = (twins >= 0) & (torch.rand(len(twins), generator=generator) < 0.5)
    images = torch.where(flip[:, None, None, None], batch.images.flip(-1), batch.images)
    return images, torch.where(flip, twins, batch.labels)


def _sticker(images: Tensor, generator: Generator) -> Tensor:
    """A plain rectangle of up to a quarter of each side, in about the image's own light."""
    count, channels, *size = images.shape
    rows, columns = (
        (torch.linspace(0, 1, length) - uniform(0.25, 0.75, (count, 1), generator)).abs()
        < uniform(0.03, 0.125, (count, 1), generator)
        for length in size
    )
    light = images.mean((1, 2, 3), keepdim=True) * uniform(0, 2, (count, 1, 1, 1), generator)
    colour = (light * uniform(0.7, 1.3, (count, channels, 1, 1), generator)).clamp(max=1)
    return torch.where(rows[:, None, :, None] & columns[:, None, None, :], colour, images)


def _from_the_side(images: Tensor, generator: Generator) -> Tensor:
    """Narrowed to as little as half the width, with level lines sloping."""
    count, _, height, width = images.shape
    linear = torch.eye(2).repeat(count, 1, 1)
    linear[:, 0, 1] = uniform(-0.25, 0.25, (count,), generator)
    linear[:, 1, 1] = 1 / uniform(0.5, 1, (count,), generator)
    centre = torch.tensor([[height - 1], [width - 1]]) / 2
    matrix = torch.cat([linear, centre - linear @ centre], dim=2)
    return layers.warp_affine(images, matrix, fill=background(images).flatten(1))


def _relight(images: Tensor, generator: Generator) -> Tensor:
    """Patches of sun and shade, a colour cast and another gamma."""
    count, channels, *size = images.shape
    field = F.interpolate(torch.randn(count, 1, 5, 5, generator=generator), size, mode="bicubic")
    patches = (4 * field).tanh() * uniform(0, 0.6, (count, 1, 1, 1), generator)
    cast = uniform(-0.15, 0.15, (count, channels, 1, 1), generator)
    gamma = uniform(-0.4, 0.25, (count, 1, 1, 1), generator).exp()
    return (images * (patches + cast).exp()).clamp(0, 1) ** gamma
