"""The German Traffic Sign Recognition Benchmark, of Stallkamp, Schlipsing, Salmen and Igel."""

import tempfile
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Generator

from scatterzoo.core.data import Split
from scatterzoo.core.errors import UserError
from scatterzoo.data.images.base import ImageBatch
from scatterzoo.data.images.folder import ImageFolder
from scatterzoo.data.images.memory import Columns, Example
from scatterzoo.data.images.reading import list_classes
from scatterzoo.data.images.roadside import roadside
from scatterzoo.data.images.tables import LabelTable

_IMAGES = {"train": "GTSRB/Training", "test": "GTSRB/Final_Test/Images"}  # torchvision's layout
_TEST_LABELS = "GT-final_test.csv"


class Gtsrb(ImageFolder):
    """Traffic signs in 43 classes, from torchvision unless ``train`` names images of your own.

    Args:
        whole: Train on all 39,209 images, where torchvision has 26,640. ``gtsrb/`` in ``data_dir``
            must then hold ``Train/CLASS/``, ``Test/`` and ``Test.csv``.
        roadside: Besides ``jitter``, show some training signs from the side, in patchy light, with
            a sticker, or in a mirror where that makes a sign too.
    """

    kind = "gtsrb"

    def __init__(self, *, whole: bool = False, roadside: bool = False, **common: Any) -> None:
        super().__init__(**common)
        self.whole, self.roadside = whole, roadside

    def batch(self, split: Split, ids: list[int], generator: Generator) -> ImageBatch:
        batch = super().batch(split, ids, generator)
        if self.roadside and split == "train" and self.augmenting:
            return roadside(batch, self.model_metadata["classes"], generator)
        return batch

    def _has(self, split: Split) -> bool:
        return super()._has(split) or (split != "val" and not super()._has("train"))

    def _given(self, split: Split) -> list[Example] | None:
        if not self._has(split):
            return None
        examples = super()._given(split) if super()._has(split) else self._published(split)
        # Its copies spell a class as 00007 or as 7.
        return [
            e._replace(label=str(int(e.label))) if e.label.isdecimal() else e
            for e in examples or ()
        ]

    @property
    def _train_root(self) -> Path | None:
        """Groups are named without this machine's folders, since the names decide the split."""
        if super()._has("train"):
            return super()._train_root
        return self._folder("train")

    def _published(self, split: Split) -> list[Example]:
        folder = self._folder(split)
        if split == "train":
            files, _ = list_classes(folder, "data_dir")
            self._note(f"GTSRB has {len(files):,} images to train and validate on, in {folder}")
            return [Example(*file) for file in files]
        if self.whole:
            table, path = LabelTable(folder.with_name("Test.csv"), folder.parent), "Path"
        else:
            table, path = LabelTable(folder.parents[2] / _TEST_LABELS, folder), "Filename"
        return table.examples(Columns(path, "ClassId"), self._note)

    def _folder(self, split: Split) -> Path:
        """Where a split's images are."""
        if not self.whole:
            return self._download(split) / _IMAGES[split]
        if not (folder := self.data_dir / "gtsrb" / split.title()).is_dir():
            raise UserError(
                f"data.whole=true needs {folder}. Unpack the whole set there, or leave the setting "
                "out to download torchvision's smaller training split."
            )
        return folder

    def _download(self, split: Split) -> Path:
        """The folder ``gtsrb`` that has ``split``. torchvision alone trusts half a download."""
        from torchvision.datasets import GTSRB

        folders = [place / "gtsrb" for place in (self.data_dir, self.cache_dir)]
        if found := [folder for folder in folders if (folder / _IMAGES[split]).is_dir()]:
            return found[0]
        for folder in folders:
            try:
                (folder / _IMAGES[split]).parent.mkdir(parents=True, exist_ok=True)
                staging = tempfile.TemporaryDirectory(dir=folder, prefix=".partial-")
            except OSError:
                continue
            with staging as partial, FileLock(folder / ".lock"):
                if not (folder / _IMAGES[split]).is_dir():
                    try:
                        GTSRB(partial, split, download=True)
                    except (OSError, RuntimeError) as error:
                        raise UserError(
                            f"torchvision could not download GTSRB ({error}). Try again, or give "
                            "a copy as data.train=DIR data.test=TABLE."
                        ) from error
                    for name in [_TEST_LABELS] * (split == "test") + [_IMAGES[split]]:
                        Path(partial, "gtsrb", name).replace(folder / name)
            return folder
        raise UserError(f"Cannot write in {folders[0]} or {folders[1]}. Set data_dir or cache_dir.")
