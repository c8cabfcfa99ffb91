"""Data sets that are read from one file, or from a file for each split."""

import hashlib
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from scatterzoo.core.data import Data, Split
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Natural, UserPath
from scatterzoo.data.matrices.ragged import Matrices


class SplitFiles(Data):
    """A split with no file of its own is held out of the training file.

    Matrices are ranked by a seeded hash of their names, so the order of a file does not matter.
    The test split is one of ``folds`` equal parts, and validation takes ``val_share`` of the rest.
    """

    def __init__(
        self,
        *,
        train: UserPath | None,
        val: UserPath | None,
        test: UserPath | None,
        fold: Natural,
        folds: Annotated[int, Field(ge=2)],
        val_share: Annotated[float, Field(gt=0, lt=1)],
        **common: Any,
    ) -> None:
        super().__init__(**common)
        if fold >= folds:
            raise UserError(f"data.fold must be from 0 to {folds - 1}, not {fold}.")
        self.train, self.files = train, {"val": val, "test": test}
        self.fold, self.folds, self.val_share = fold, folds, val_share
        self._splits: dict[str, Matrices] = {}

    @abstractmethod
    def read_file(self, path: Path) -> Matrices:
        """A validation or test file."""

    @abstractmethod
    def read_part(self, split: Split) -> Matrices:
        """The matrices of the training file that ``members`` gives to this split."""

    def matrices(self, split: Split) -> Matrices:
        if split not in self._splits:
            path = self.files.get(split)
            self._splits[split] = self.read_file(path) if path else self.read_part(split)
        return self._splits[split]

    def size(self, split: Split) -> int:
        return len(self.matrices(split))

    def batch(self, split: Split, ids: list[int], generator: torch.Generator) -> Matrices:
        return self.matrices(split).take(ids)

    def members(self, names: Sequence[str] | np.ndarray, split: Split) -> np.ndarray:
        """The positions of a split's matrices among ``names``."""
        keys = [hashlib.sha256(f"{self.seed} {name}".encode()).hexdigest() for name in names]
        rest, parts = np.argsort(keys, kind="stable"), {}
        if not self.files["test"]:
            folds = np.array_split(rest, self.folds)
            parts["test"] = folds.pop(self.fold)
            rest = np.concatenate(folds[self.fold :] + folds[: self.fold])
        if not self.files["val"]:
            parts["val"], rest = np.split(rest, [max(round(self.val_share * len(rest)), 1)])
        parts["train"] = rest
        if not all(map(len, parts.values())):
            raise UserError(
                f"data.train has {len(names)} examples, too few to hold some out. Give more, or "
                "set data.val and data.test."
            )
        return parts[split]
