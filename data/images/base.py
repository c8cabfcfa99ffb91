"""What every image data set shares: its batches, and the user's own validation and test images."""

import os
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

from scatterzoo.core.data import Data, Split
from scatterzoo.core.errors import UserError, nearest
from scatterzoo.core.settings import Positive, UserPath
from scatterzoo.data.images import hub
from scatterzoo.data.images.groups import fingerprints, near_copies
from scatterzoo.data.images.memory import Columns, Example, list_examples, read_pictures
from scatterzoo.data.images.pixels import fit
from scatterzoo.data.images.reading import (
    MAX_MEGAPIXELS,
    UnreadableImage,
    is_image_name,
    list_classes,
    name_some,
)
from scatterzoo.data.images.tables import LabelTable

_LEAK = 0.02  # the share of held-out images with a near copy in training at which to warn
_SMALL_BATCH = 0.25  # gigabytes that a batch may always take, so that a low limit means streaming
_WORKERS = 8  # at most, for a streamed split, unless the run names a number


class ImageBatch(NamedTuple):
    images: Tensor  # [B, C, H, W], from 0 to 1
    labels: Tensor  # [B], positions in the model's classes
    names: list[str] | None = None  # the files, or places such as train[3], unless generated


class _Split(NamedTuple):
    examples: list[Example]  # those that can be read
    labels: Tensor
    images: Tensor | None  # in half precision, or None if each batch reads its own
    fingerprints: Tensor


class ImageData(Data):
    """Labelled images. A subclass gives a split as examples, or generates its batches.

    The metadata are ``classes`` (names), ``channels`` and ``size`` (height, width).

    Args:
        val, test: In place of that split: a folder with a folder of images for each class, a table
            of paths and labels, or a Hugging Face data set.
        path, label: The columns of the images and of their classes, if they are not to be detected.
        root: The folder where a table's paths start. By default the table's own, or for
            rows in memory the working folder.
        encoding: A table's, if it is not to be detected.
        subset: The configuration of a Hugging Face data set.
        skip_unreadable: Leave out a damaged file, with a note, instead of stopping.
        max_megapixels: The largest image file to open.
        max_gigabytes: The most memory that one split may take. A larger one is streamed.

    Attributes:
        augmenting: Whether training images from files are changed at random.
    """

    def __init__(
        self,
        *,
        val: hub.Place | None = None,
        test: hub.Place | None = None,
        path: str | None = None,
        label: str | None = None,
        root: UserPath | None = None,
        encoding: str | None = None,
        subset: str | None = None,
        skip_unreadable: bool = False,
        max_megapixels: Positive = MAX_MEGAPIXELS,
        max_gigabytes: Positive = 8,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.places: dict[Split, str | None] = {"train": None, "val": val, "test": test}
        self.columns, self.root, self.encoding = Columns(path, label), root, encoding
        self.subset, self.skip_unreadable = subset, skip_unreadable
        self.max_megapixels, self.max_gigabytes = max_megapixels, max_gigabytes
        self.augmenting = True
        self._loaded: dict[Split, _Split] = {}

    def size(self, split: Split) -> int:
        return len(self._split(split).labels)

    def batch(self, split: Split, ids: list[int], generator: Generator) -> ImageBatch:
        whole = self._split(split)
        examples = [whole.examples[i] for i in ids]
        if whole.images is not None:
            images = whole.images[ids]
        else:
            read = list(self._canvases(examples))
            if lost := [image for image in read if isinstance(image, UnreadableImage)]:
                raise UserError(f"Can no longer read {name_some(lost)}. Put it back, and resume.")
            images = torch.stack([image for image in read if isinstance(image, Tensor)])
        return ImageBatch(images.float(), whole.labels[ids], [str(e.source) for e in examples])

    def train_dataloader(self) -> DataLoader:
        self.size("train")
        if "train" in self._loaded and self._loaded["train"].images is None:
            spare = min((os.cpu_count() or 1) - 1, _WORKERS)
            self._loader_workers = self._loader_workers or spare
        return super().train_dataloader()

    def reads_in_folder(self, path: Path) -> bool:
        return is_image_name(path.name) or hub.is_part(path)

    def _given(self, split: Split) -> list[Example] | None:
        """The examples that the user gave for a split, if any."""
        if split in self.examples_in_memory:
            return self._listed(self.examples_in_memory[split], split)
        if (place := self.places[split]) is None:
            return None
        if hub.is_data_set(place):
            splits = hub.load_splits(place, self.subset, self.cache_dir)
            if split not in splits and list(splits) != ["train"]:
                raise UserError(f"data.{split}={place} has no labelled {split} split.")
            return self._listed(splits[split if split in splits else "train"], split)
        if (path := Path(place)).is_file():
            table = LabelTable(path, self.root or path.parent, self.encoding)
            return table.examples(self._columns(split), self._note)
        files, ignored = list_classes(path, f"data.{split}")
        if ignored:
            self._note(
                f"data.{split}: left out what is no image in a class's folder: {name_some(ignored)}"
            )
        return [Example(*file) for file in files]

    def _listed(self, rows: Any, split: Split) -> list[Example]:
        return list_examples(rows, split, self._columns(split), self.root, self._note)

    def _has(self, split: Split) -> bool:
        """Whether a split is given, so that it need not be held out."""
        return bool(self.places[split]) or split in self.examples_in_memory

    def _examples(self, split: Split) -> Sequence[Example]:
        """The examples of a split that was not given, unless the subclass generates it."""
        raise UserError(f"Give the images as data.{split}.")

    def _columns(self, split: Split) -> Columns:
        return self.columns if split == "train" else self.columns._replace(group=None)

    def _split(self, split: Split) -> _Split:
        if split not in self._loaded:
            given = None if split == "train" else self._given(split)
            self._loaded[split] = self._load(given or self._examples(split), split)
            for held_out in self._loaded if split == "train" else [split]:
                if held_out != "train" and "train" in self._loaded:
                    self._warn_of_copies(held_out)
        return self._loaded[split]

    def _load(self, examples: Sequence[Example], split: Split) -> _Split:
        """Reads each image, even of a split that is streamed, so that a fault shows at once."""
        classes = {name: label for label, name in enumerate(self.model_metadata["classes"])}
        if stray := next((example for example in examples if example.label not in classes), None):
            raise UserError(
                f"{stray.source} is in class {stray.label!r}, which the model does not know. "
                f"{nearest(stray.label, classes)}"
            )
        images = self._allocate(len(examples), split)
        kept: list[Example] = []
        unreadable, prints = [], []
        pairs = zip(examples, self._canvases(examples), strict=True)
        bar = tqdm(pairs, f"Reading {split}", len(examples), leave=False, delay=2, disable=None)
        pending = iter(bar)
        while chunk := list(islice(pending, self.batch_size)):
            unreadable += [image for _, image in chunk if isinstance(image, UnreadableImage)]
            if read := [image for _, image in chunk if isinstance(image, Tensor)]:
                prints.append(fingerprints(stack := torch.stack(read)))
                if images is not None:
                    images[len(kept) : len(kept) + len(read)] = stack
                kept += [example for example, image in chunk if isinstance(image, Tensor)]
        if unreadable and not (self.skip_unreadable and kept):
            advice = ", or set data.skip_unreadable=true" if not self.skip_unreadable else ""
            raise UserError(f"Cannot read {name_some(unreadable)}. Mend or remove them{advice}.")
        if unreadable:
            self._note(f"left out what cannot be read: {name_some(unreadable)}")
        labels = torch.tensor([classes[example.label] for example in kept])
        return _Split(kept, labels, images, torch.cat(prints))

    def _allocate(self, count: int, split: Split) -> Tensor | None:
        """Room for a split's images, or None if they are too many."""
        channels, (height, width) = self.model_metadata["channels"], self.model_metadata["size"]
        if channels not in (1, 3):
            raise UserError(f"The model takes {channels} channels, and pictures have 1 or 3.")
        each = channels * height * width / 1e9
        batch = 24 * min(self.batch_size, count) * each  # about six copies in float32
        if batch > max(self.max_gigabytes, _SMALL_BATCH):
            raise UserError(
                f"One batch needs {batch:.3g} GB at {height}x{width}, above data.max_gigabytes="
                f"{self.max_gigabytes:g}. Raise it, or lower data.size or data.batch_size."
            )
        if (needed := batch + 2 * count * each) > self.max_gigabytes:
            self._note(
                f"the {count:,} {split} images would take {needed:.3g} GB, above "
                f"data.max_gigabytes={self.max_gigabytes:g}, so they are streamed: each batch "
                "reads its own"
            )
            return None
        return torch.empty(count, channels, height, width, dtype=torch.float16)

    def _canvases(self, examples: Sequence[Example]) -> Iterator[Tensor | UnreadableImage]:
        sources = [example.source for example in examples]
        for read in read_pictures(
            sources, self._longest, self.max_megapixels, "data.max_megapixels"
        ):
            yield read if isinstance(read, UnreadableImage) else self._fit(read.pixels).half()

    @property
    def _longest(self) -> int:
        """The side to which a picture may be shrunk as it is read."""
        return 2 * max(self.model_metadata["size"])

    def _fit(self, pixels: Tensor) -> Tensor:
        return fit(pixels, self.model_metadata["channels"], tuple(self.model_metadata["size"]))[0]

    def _warn_of_copies(self, split: Split) -> None:
        held_out, train = self._loaded[split], self._loaded["train"]
        share, one, other = near_copies(held_out.fingerprints, train.fingerprints)
        if share >= _LEAK:
            if self._has(split):
                advice = "data.group cannot move a given split, so take the copies out of training."
            elif self.columns.group:
                advice = f"data.group={self.columns.group} puts them in different groups. Widen it."
            else:
                advice = (
                    "Keep the frames of one object in one split, as data.group=COLUMN or "
                    "data.group=REGEX does."
                )
            warnings.warn(
                f"{share:.0%} of the {split} images have a near copy in training, as "
                f"{held_out.examples[one].source} has {train.examples[other].source}, so "
                f"{split}/error may be too low. {advice}",
                stacklevel=1,
            )
