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
from scatterzoo.data.images.pixels import fit
from scatterzoo.data.images.reading import (
    Example,
    UnreadableImage,
    list_classes,
    name_some,
    read_images,
)


class ImageBatch(NamedTuple):
    images: Tensor  # [B, C, H, W], from 0 to 1
    labels: Tensor  # [B], positions in the model's classes
    names: list[str] | None = None  # the files, if the images came from files


class ImageData(Data):
    """Labelled images. A subclass gives a split as files, or generates its batches.

    The facts are ``classes`` (names), ``channels`` and ``size`` (height, width).

    Args:
        val, test: A folder with a folder of images for each class, in place of that split.
        skip_unreadable: Leave out a damaged file, with a note, instead of stopping.
        max_megapixels: The largest image file to open.
        max_gigabytes: The most memory that one split's files may take, once on the canvas.
    """

    def __init__(
        self,
        *,
        val: UserPath | None,
        test: UserPath | None,
        skip_unreadable: bool,
        max_megapixels: Positive,
        max_gigabytes: Positive,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.folders: dict[Split, Path | None] = {"train": None, "val": val, "test": test}
        self.skip_unreadable = skip_unreadable
        self.max_megapixels, self.max_gigabytes = max_megapixels, max_gigabytes
        self._loaded: dict[Split, ImageBatch | None] = {}
        self._notes: list[str] = []

    @abstractmethod
    def _files(self, split: Split) -> Sequence[Example] | None:
        """The files of a split that has no folder of its own, or None if it is generated."""

    def _from_files(self, split: Split) -> ImageBatch | None:
        """A whole split in half precision, or None if it is generated."""
        if split not in self._loaded:
            folder = self.folders[split]
            files = self._list(folder, f"data.{split}") if folder else self._files(split)
            self._loaded[split] = None if files is None else self._load(files, split)
        return self._loaded[split]

    def size(self, split: Split) -> int:
        whole = self._from_files(split)
        assert whole is not None
        return len(whole.labels)

    def batch(self, split: Split, ids: list[int], generator: Generator) -> ImageBatch:
        whole = self._from_files(split)
        assert whole is not None and whole.names is not None
        return ImageBatch(
            whole.images[ids].float(), whole.labels[ids], [whole.names[i] for i in ids]
        )

    def notes(self) -> list[str]:
        return self._notes

    def _list(self, folder: Path, key: str) -> list[Example]:
        examples, ignored = list_classes(folder, key)
        if ignored:
            self._notes.append(
                f"{key}: left out what is no image in a class's folder: {name_some(ignored)}"
            )
        return examples

    def _load(self, files: Sequence[Example], split: Split) -> ImageBatch:
        classes = {name: label for label, name in enumerate(self.facts["classes"])}
        channels, (height, width) = self.facts["channels"], self.facts["size"]
        if channels not in (1, 3):
            raise UserError(f"The model takes {channels} channels, and image files have 1 or 3.")
        if stray := next((file for file in files if file.label not in classes), None):
            raise UserError(
                f"{stray.path} is in class {stray.label!r}, which the model does not know. "
                f"{nearest(stray.label, classes)}"
            )
        # Two bytes a value, and about six copies of one batch in float32.
        bytes_each = 2 * len(files) + 24 * min(self.batch_size, len(files))
        if (needed := bytes_each * channels * height * width / 1e9) > self.max_gigabytes:
            raise UserError(
                f"The {len(files):,} {split} images need {needed:.3g} GB at {height}x{width}, "
                f"above data.max_gigabytes={self.max_gigabytes:g}. Raise it, or lower data.size."
            )

        images = torch.empty(len(files), channels, height, width, dtype=torch.float16)
        kept: list[Example] = []
        unreadable = []
        pictures = read_images(
            [file.path for file in files],
            2 * max(height, width),
            self.max_megapixels,
            "data.max_megapixels",
        )
        for file, picture in zip(files, pictures, strict=True):
            if isinstance(picture, UnreadableImage):
                unreadable.append(picture)
            else:
                images[len(kept)] = fit(picture.pixels, channels, (height, width))[0]
                kept.append(file)
        if unreadable and not self.skip_unreadable:
            raise UserError(
                f"Cannot read {name_some(unreadable)}. Mend or remove the files, or set "
                "data.skip_unreadable=true."
            )
        if unreadable:
            self._notes.append(f"left out what cannot be read: {name_some(unreadable)}")
        labels = torch.tensor([classes[file.label] for file in kept])
        return ImageBatch(images[: len(kept)], labels, [str(file.path) for file in kept])
