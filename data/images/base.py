"""What every image data set shares: its batches, and the user's own validation and test folders."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from scatterzoo.core.data import Data, Split
from scatterzoo.core.errors import UserError, nearest
from scatterzoo.core.settings import Positive, UserPath
from scatterzoo.data.images.memory import Example, read_pictures
from scatterzoo.data.images.pixels import fit
from scatterzoo.data.images.reading import (
    MAX_MEGAPIXELS,
    UnreadableImage,
    list_classes,
    name_some,
)


class ImageBatch(NamedTuple):
    images: Tensor  # [B, C, H, W], from 0 to 1
    labels: Tensor  # [B], positions in the model's classes
    names: list[str] | None = None  # the files, or places such as train[3], unless generated


class ImageData(Data):
    """Labelled images. A subclass gives a split as examples, or generates its batches.

    The metadata are ``classes`` (names), ``channels`` and ``size`` (height, width).

    Args:
        val, test: A folder with a folder of images for each class, in place of that split.
        skip_unreadable: Leave out a damaged file, with a note, instead of stopping.
        max_megapixels: The largest image file to open.
        max_gigabytes: The most memory that one split's images may take, once on the canvas.
    """

    def __init__(
        self,
        *,
        val: UserPath | None = None,
        test: UserPath | None = None,
        skip_unreadable: bool = False,
        max_megapixels: Positive = MAX_MEGAPIXELS,
        max_gigabytes: Positive = 8,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.folders: dict[Split, Path | None] = {"train": None, "val": val, "test": test}
        self.skip_unreadable = skip_unreadable
        self.max_megapixels, self.max_gigabytes = max_megapixels, max_gigabytes
        self._loaded: dict[Split, ImageBatch | None] = {}
        self._notes: list[str] = []

    @abstractmethod
    def _examples(self, split: Split) -> Sequence[Example] | None:
        """The examples of a split that was not given, or None if it is generated."""

    def _given(self, split: Split) -> list[Example] | None:
        """The examples that the user gave for a split, if any."""
        if (folder := self.folders[split]) is None:
            return None
        files, ignored = list_classes(folder, f"data.{split}")
        if ignored:
            self._notes.append(
                f"data.{split}: left out what is no image in a class's folder: {name_some(ignored)}"
            )
        return [Example(*file) for file in files]

    def _whole(self, split: Split) -> ImageBatch | None:
        """A whole split in half precision, or None if it is generated."""
        if split not in self._loaded:
            given = None if split == "train" else self._given(split)
            examples = given or self._examples(split)
            self._loaded[split] = None if examples is None else self._load(examples, split)
        return self._loaded[split]

    def size(self, split: Split) -> int:
        whole = self._whole(split)
        assert whole is not None
        return len(whole.labels)

    def batch(self, split: Split, ids: list[int], generator: Generator) -> ImageBatch:
        whole = self._whole(split)
        assert whole is not None and whole.names is not None
        return ImageBatch(
            whole.images[ids].float(), whole.labels[ids], [whole.names[i] for i in ids]
        )

    def notes(self) -> list[str]:
        return self._notes

    def _load(self, examples: Sequence[Example], split: Split) -> ImageBatch:
        classes = {name: label for label, name in enumerate(self.model_metadata["classes"])}
        channels, (height, width) = self.model_metadata["channels"], self.model_metadata["size"]
        if channels not in (1, 3):
            raise UserError(f"The model takes {channels} channels, and pictures have 1 or 3.")
        if stray := next((example for example in examples if example.label not in classes), None):
            raise UserError(
                f"{stray.source} is in class {stray.label!r}, which the model does not know. "
                f"{nearest(stray.label, classes)}"
            )
        # Two bytes a value, and about six copies of one batch in float32.
        bytes_each = 2 * len(examples) + 24 * min(self.batch_size, len(examples))
        if (needed := bytes_each * channels * height * width / 1e9) > self.max_gigabytes:
            raise UserError(
                f"The {len(examples):,} {split} images need {needed:.3g} GB at {height}x{width}, "
                f"above data.max_gigabytes={self.max_gigabytes:g}. Raise it, or lower data.size."
            )

        images = torch.empty(len(examples), channels, height, width, dtype=torch.float16)
        kept: list[Example] = []
        unreadable = []
        pictures = read_pictures(
            [example.source for example in examples],
            2 * max(height, width),
            self.max_megapixels,
            "data.max_megapixels",
        )
        for example, picture in zip(examples, pictures, strict=True):
            if isinstance(picture, UnreadableImage):
                unreadable.append(picture)
            else:
                images[len(kept)] = fit(picture.pixels, channels, (height, width))[0]
                kept.append(example)
        if unreadable and not self.skip_unreadable:
            raise UserError(
                f"Cannot read {name_some(unreadable)}. Mend or remove them, or set "
                "data.skip_unreadable=true."
            )
        if unreadable:
            self._notes.append(f"left out what cannot be read: {name_some(unreadable)}")
        labels = torch.tensor([classes[example.label] for example in kept])
        return ImageBatch(images[: len(kept)], labels, [str(example.source) for example in kept])
