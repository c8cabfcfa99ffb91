"""The user's own images: a folder for each class."""

import hashlib
import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Generator, Tensor

from scatterzoo import layers
from scatterzoo.core.data import Split
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, NonNegative, Share, UserPath
from scatterzoo.data.images.base import ImageBatch, ImageData
from scatterzoo.data.images.pixels import background
from scatterzoo.data.images.reading import Example, name_some, read_headers

_HeldOut = Annotated[float, Field(gt=0, lt=0.5)]
_SURVEYED = 500  # files whose headers decide the canvas


@dataclass(frozen=True)
class Jitter:
    """The most that a training image is moved at random."""

    degrees: NonNegative
    scale: Annotated[float, Field(ge=0, lt=1)]
    shift: Share
    mirror: bool

    def __call__(self, images: Tensor, generator: Generator) -> Tensor:
        noise = 2 * torch.rand(len(images), 5, generator=generator) - 1
        if self.mirror:
            images = torch.where(noise[:, 4, None, None, None] > 0, images.flip(-1), images)
        return layers.warp_similarity(
            images,
            angle=noise[:, 0] * math.radians(self.degrees),
            scale=1 + noise[:, 1] * self.scale,
            shift=noise[:, 2:4] * self.shift * torch.tensor(images.shape[2:]),
            fill=background(images).flatten(1),
        )


class ImageFolder(ImageData):
    """Images of any size and colour, each fitted to one canvas and kept in memory.

    Args:
        train: A folder with a folder of images for each class.
        val_share, test_share: The share of each class to hold out where a split has no folder.
        size: The canvas's (height, width), or its longer side, with the shape of a usual image.
        channels: 1, 3, or None for colour if any image has it.
        jitter: Random changes to training images.
    """

    kind = "image_folder"

    def __init__(
        self,
        *,
        train: UserPath | None,
        val_share: _HeldOut,
        test_share: _HeldOut,
        size: Count | tuple[Count, Count],
        channels: Literal[1, 3] | None,
        jitter: Jitter,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.root = train
        self.shares: dict[Split, float] = {"val": val_share, "test": test_share}
        self.canvas, self.channels, self.jitter = size, channels, jitter

    def learn_facts(self) -> dict[str, Any]:
        files = self._files("train")
        classes = sorted({file.label for file in files})
        if len(classes) < 2:
            raise UserError(
                f"data.train={self.root} has one class, {classes[0]!r}, and needs two or more. "
                "If the classes' folders are inside that one, give it as data.train."
            )
        paths = [file.path for file in files]
        headers = read_headers(paths[:: math.ceil(len(paths) / _SURVEYED)])
        if not headers:
            raise UserError(f"Cannot read the images in data.train: {name_some(paths, 3)}.")
        size = self.canvas
        if isinstance(size, int):
            aspect = median(height / width for (height, width), _ in headers)
            size = max(round(size * min(aspect, 1)), 1), max(round(size / max(aspect, 1)), 1)
        channels = self.channels or max(header.channels for header in headers)
        return {"classes": classes, "channels": channels, "size": list(size)}

    def batch(self, split: Split, ids: list[int], generator: Generator) -> ImageBatch:
        batch = super().batch(split, ids, generator)
        if split == "train":
            return batch._replace(images=self.jitter(batch.images, generator))
        return batch

    def _files(self, split: Split) -> list[Example]:
        if not self._splits[split]:
            raise UserError(
                f"data.train={self.root} has too few images to hold any out for {split}. Give at "
                f"least three in a class, or a folder as data.{split}."
            )
        return self._splits[split]

    @cached_property
    def _splits(self) -> dict[Split, list[Example]]:
        """Each class is dealt out in an order that depends on the seed and the files' names."""
        if self.root is None:
            raise UserError("Give the images as data.train=DIR or, to evaluate, data.test=DIR.")
        by_class = defaultdict(list)
        for file in self._list(self.root, "data.train"):
            by_class[file.label].append(file)
        splits: dict[Split, list[Example]] = {"train": [], "val": [], "test": []}
        for files in by_class.values():
            rest = sorted(files, key=self._rank)
            for split, share in self.shares.items():
                if not self.folders[split]:
                    count = min(max(round(share * len(files)), 1), len(rest) - 1)
                    splits[split] += rest[:count]
                    rest = rest[count:]
            splits["train"] += rest
        return {split: sorted(files) for split, files in splits.items()}

    def _rank(self, file: Example) -> bytes:
        name = f"{self.seed}/{file.label}/{file.path.name}"
        return hashlib.sha256(name.encode(errors="surrogateescape")).digest()
