"""The user's own images: folders, a table of labels, a Hugging Face data set, or in memory."""

import math
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from torch import Generator

from scatterzoo.core import timm_models
from scatterzoo.core.data import Split
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count
from scatterzoo.core.splits import describe_held_out, hash_ranks, hold_out, share_of
from scatterzoo.data.images import hub
from scatterzoo.data.images.base import ImageBatch, ImageData
from scatterzoo.data.images.groups import deal_groups, match_groups
from scatterzoo.data.images.jitter import Jitter
from scatterzoo.data.images.memory import Example, survey
from scatterzoo.data.images.reading import Header, name_some

_HeldOut = Annotated[float, Field(gt=0, lt=0.5)]
_SURVEYED = 500  # images whose headers decide the canvas
_SIDE = 64


class ImageFolder(ImageData):
    """Images of any size and colour, each fitted to one canvas.

    Args:
        train: A folder with a folder of images for each class, a table of paths and labels, or a
            Hugging Face data set, whose own validation and test splits are then used too.
        val_share, test_share: The share of each class to hold out where a split is not given.
        group: What must stay in one split: a column, or a regular expression whose captures (or
            whole match) in an image's path name its group.
        size: The canvas's (height, width), or its longer side, with the shape of a usual image.
            None is 64, or up to the input size of ``backbone`` if the images are that large.
        backbone: The timm model that will see the images.
        channels: 1, 3, or None for colour if any image has it.
        jitter: Random changes to training images.
    """

    kind = "image_folder"
    takes_examples = True

    def __init__(
        self,
        *,
        train: hub.Place | None = None,
        val_share: _HeldOut = 0.1,
        test_share: _HeldOut = 0.1,
        group: str | None = None,
        size: Count | tuple[Count, Count] | None = _SIDE,
        backbone: str | None = None,
        channels: Literal[1, 3] | None = None,
        jitter: Jitter = Jitter(),
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.places["train"], self.columns = train, self.columns._replace(group=group)
        self.shares: dict[Split, float] = {"val": val_share, "test": test_share}
        self.canvas, self.backbone, self.channels, self.jitter = size, backbone, channels, jitter

    def learn_metadata(self) -> dict[str, Any]:
        examples = self._examples("train")
        classes = sorted({example.label for example in examples})
        if len(classes) < 2:
            hint = " If the classes' folders are inside that one, give it as data.train."
            is_folder = self.places["train"] and Path(self.places["train"]).is_dir()
            raise UserError(
                f"{self._origin} has one class, {classes[0]!r}, and needs two or more."
                + (hint if is_folder else "")
            )
        sources = [example.source for example in examples]
        headers = survey(sources[:: math.ceil(len(sources) / _SURVEYED)])
        if not headers:
            raise UserError(f"Cannot read the images in {self._origin}: {name_some(sources, 3)}.")
        size = self.canvas or self._usual_side(headers)
        if isinstance(size, int):
            aspect = median(height / width for (height, width), _ in headers)
            size = max(round(size * min(aspect, 1)), 1), max(round(size / max(aspect, 1)), 1)
        channels = self.channels or max(header.channels for header in headers)
        return {"classes": classes, "channels": channels, "size": list(size)}

    def batch(self, split: Split, ids: list[int], generator: Generator) -> ImageBatch:
        batch = super().batch(split, ids, generator)
        if split == "train" and self.augmenting:
            return batch._replace(images=self.jitter(batch.images, generator))
        return batch

    def _usual_side(self, headers: list[Header]) -> int:
        if not self.backbone:
            return _SIDE
        wanted = max(timm_models.describe(self.backbone)[1].input_size[1:])
        return min(wanted, max(round(median(max(header.size) for header in headers)), _SIDE))

    def _has(self, split: Split) -> bool:
        return super()._has(split) or split in self._hub

    def _given(self, split: Split) -> list[Example] | None:
        own = split != "train" and super()._has(split)
        if not own and split in self._hub:
            return self._listed(self._hub[split], split)
        return super()._given(split)

    def _examples(self, split: Split) -> list[Example]:
        if not self._splits[split]:
            what = f"groups of data.group={self.columns.group}" if self.columns.group else "images"
            raise UserError(
                f"{self._origin} has too few {what} to hold any out for {split}. Give at least "
                f"three in a class, or a folder as data.{split}."
            )
        return self._splits[split]

    @property
    def _origin(self) -> str:
        """What the user calls the training images."""
        return f"data.train={self.places['train']}" if self.places["train"] else "train"

    @cached_property
    def _hub(self) -> dict[Split, Any]:
        """The splits of ``train``, if that is a Hugging Face data set."""
        place = self.places["train"]
        if not (place and hub.is_data_set(place)):
            return {}
        return hub.load_splits(place, self.subset, self.cache_dir)

    @cached_property
    def _splits(self) -> dict[Split, list[Example]]:
        if (examples := self._given("train")) is None:
            raise UserError("Give the images as data.train=DIR or, to evaluate, data.test=DIR.")
        shares = {split: share for split, share in self.shares.items() if not self._has(split)}
        deal = self._deal_groups if self.columns.group and shares else self._deal_images
        splits: dict[Split, list[Example]] = {"train": [], "val": [], "test": []}
        for example, split in zip(examples, deal(examples, shares), strict=True):
            splits[split].append(example)
        counts = {split: len(splits[split]) for split in shares}
        self._note(*describe_held_out(counts, len(examples), "images"))
        return splits

    def _deal_images(self, examples: list[Example], shares: dict[Split, float]) -> list[Split]:
        """Each class is dealt out in an order that depends on the seed and the images' names."""
        ranks = hash_ranks(f"{self.seed}/{e.label}/{e.source.name}" for e in examples)
        by_class = defaultdict(list)
        for i in np.argsort(ranks, kind="stable"):
            by_class[examples[i].label].append(i)
        dealt: dict[int, Split] = {}
        for order in by_class.values():
            counts: dict[Split, int] = {}
            for split, share in shares.items():  # One image always stays for training.
                most = len(order) - 1 - sum(counts.values())
                counts[split] = min(share_of(len(order), share), most)
            for split, part in hold_out(order, counts, "images").items():
                dealt |= dict.fromkeys(part.tolist(), split)
        return [dealt[i] for i in range(len(examples))]

    def _deal_groups(self, examples: list[Example], shares: dict[Split, float]) -> list[Split]:
        groups = [example.group for example in examples if example.group is not None]
        if not groups:
            groups = match_groups(examples, str(self.columns.group), self._train_root)
        dealt = deal_groups(groups, [example.label for example in examples], shares, self.seed)
        sizes = (
            f"{len({g for g, s in zip(groups, dealt, strict=True) if s == split}):,} for {split}"
            for split in ("train", *shares)
        )
        self._note(
            f"data.group makes {len(set(groups)):,} groups, such as {groups[0]!r}: "
            + ", ".join(sizes)
        )
        for split in shares:
            held = {e.label for e, s in zip(examples, dealt, strict=True) if s == split}
            if held and (absent := sorted({e.label for e in examples} - held)):
                self._note(
                    f"{split}/error leaves out the classes that have too few groups to hold one "
                    f"out: {name_some(absent)}"
                )
        return dealt

    @property
    def _train_root(self) -> Path | None:
        """The folder below which ``group`` is matched in a path."""
        if not self.places["train"]:
            return self.root
        place = Path(self.places["train"])
        return place if place.is_dir() else self.root or place.parent
