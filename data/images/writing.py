"""Saving the views that a network took of a picture."""

import math
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from scatterzoo import layers
from scatterzoo.core.streams import writing
from scatterzoo.data.images.pixels import Placement, background, rescale
from scatterzoo.data.images.reading import Picture

LONGEST = 1024  # pixels on the longer side of a saved view, and of the picture that it is read from


def save_views(picture: Picture, coords: Tensor, name: Path) -> None:
    """Read each view again from the picture itself, in its own colours and at its resolution.

    coords [N, h, w, 2] are in the picture's pixels before it was shrunk.
    """
    pixels = picture.pixels[None]
    coords = rescale(coords, Placement(0, 0, *picture.size).matrix(pixels.shape[2:]))
    for number, view in enumerate(coords, 1):
        image = layers.sample(pixels, _finer(view)[None], fill=background(pixels).flatten(1))[0]
        array = (255 * image.clamp(0, 1)).round().byte().permute(1, 2, 0).squeeze(2).numpy()
        # The old suffix stays in the name, so a.jpg and a.png do not overwrite each other.
        path = name.with_name(f"{name.name}.view{number if len(coords) > 1 else ''}.png")
        with writing(path) as partial:
            Image.fromarray(array).save(partial)


def _finer(view: Tensor) -> Tensor:
    """The grid [h, w, 2], with about one point for each pixel that it covers."""
    diagonal = float((view[-1, -1] - view[0, 0]).norm())
    factor = min(max(diagonal / math.hypot(*view.shape[:2]), 1), LONGEST / max(view.shape))
    for axis, length in enumerate(view.shape[:2]):
        positions = torch.linspace(0, length - 1, max(round(length * factor), 1))
        view = layers.interpolate_index(view, axis, positions)
    return view
