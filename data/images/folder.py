"""The user's own images: a folder for each class, or examples in memory."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Generator, Tensor

from scatterzoo import layers
from scatterzoo.core.data import Split
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, NonNegative, Share, UserPath
from scatterzoo.core.splits import hash_ranks, hold_out, share_of
from scatterzoo.data.images.base import ImageBatch, ImageData
from scatterzoo.data.images.memory import Example, list_examples, survey
from scatterzoo.data.images.pixels import background
from scatterzoo.data.images.reading import name_some

_HeldOut = Annotated[float, Field(gt=0, lt=0.5)]
_SURVEYED = 500  # images whose headers decide the canvas


@dataclass(frozen=True)
class Jitter:
    """The most that a training image is changed at random.

    Args:
        degrees: Its turn, either way.
        scale: The share by which it grows or shrinks.
        shift: Its move, as a share of each side.
        mirror: Whether left and right may swap.
    """

    degrees: NonNegative = 10
    scale: Annotated[float, Field(ge=0, lt=1)] = 0.1
    shift: Share = 0.05
    mirror: bool = False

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
        val_share, test_share: The share of each class to hold out where a split is not given.
        size: The canvas's (height, width), or its longer side, with the shape of a usual image.
        channels: 1, 3, or None for colour if any image has it.
        jitter: Random changes to training images.
    """

    kind = "image_folder"
    takes_examples = True

    def __init__(
        self,
        *,
        train: UserPath | None = None,
        val_share: _HeldOut = 0.1,
        test_share: _HeldOut = 0.1,
        size: Count | tuple[Count, Count] = 64,
        channels: Literal[1, 3] | None = None,
        jitter: Jitter = Jitter(),
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.folders["train"] = train
        self.shares: dict[Split, float] = {"val": val_share, "test": test_share}
        self.canvas, self.channels, self.jitter = size, channels, jitter

    def learn_metadata(self) -> dict[str, Any]:
        examples = self._examples("train")
        classes = sorted({example.label for example in examples})
        if len(classes) < 2:
            hint = " If the classes' folders are inside that one, give it as data.train."
            raise UserError(
                f"{self._origin} has one class, {classes[0]!r}, and needs two or more."
                + ("" if "train" in self.examples_in_memory else hint)
            )
        sources = [example.source for example in examples]
        headers = survey(sources[:: math.ceil(len(sources) / _SURVEYED)])
        if not headers:
            raise UserError(f"Cannot read the images in {self._origin}: {name_some(sources, 3)}.")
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

    def _given(self, split: Split) -> list[Example] | None:
        if split in self.examples_in_memory:
            return list_examples(self.examples_in_memory[split], split)
        return super()._given(split)

    def _examples(self, split: Split) -> list[Example]:
        if not self._splits[split]:
            raise UserError(
                f"{self._origin} has too few images to hold any out for {split}. Give at least "
                f"three in a class, or a folder as data.{split}."
            )
        return self._splits[split]

    @property
    def _origin(self) -> str:
        """What the user calls the training images."""
        in_memory = "train" in self.examples_in_memory
        return "train" if in_memory else f"data.train={self.folders['train']}"

    @cached_property
    def _splits(self) -> dict[Split, list[Example]]:
        """Each class is dealt out in an order that depends on the seed and the images' names."""
        if (examples := self._given("train")) is None:
            raise UserError("Give the images as data.train=DIR or, to evaluate, data.test=DIR.")
        ranks = hash_ranks(f"{self.seed}/{label}/{source.name}" for source, label in examples)
        by_class = defaultdict(list)
        for i in np.argsort(ranks, kind="stable"):
            by_class[examples[i].label].append(i)
        ids: dict[Split, list[int]] = {"train": [], "val": [], "test": []}
        for order in by_class.values():
            for split, part in hold_out(order, self._counts(len(order)), "images").items():
                ids[split] += part.tolist()
        return {split: [examples[i] for i in sorted(part)] for split, part in ids.items()}

    def _counts(self, size: int) -> dict[Split, int]:
        """How many of a class's images each split takes. One always stays for training."""
        counts: dict[Split, int] = {}
        for split, share in self.shares.items():
            if not self.folders[split] and split not in self.examples_in_memory:
                counts[split] = min(share_of(size, share), size - 1 - sum(counts.values()))
        return counts
