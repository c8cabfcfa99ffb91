"""Data sets that are read from one file, or from a file for each split."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from scatterzoo.core.data import Data, Split
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Natural, UserPath
from scatterzoo.core.splits import describe_held_out, hash_ranks, hold_out, share_of
from scatterzoo.data.matrices.ragged import Matrices


class SplitFiles(Data):
    """A split with no file or examples of its own is held out of the training data.

    Matrices are ranked by a seeded hash of their names, so the order of a file does not matter.

    Args:
        train: The file to learn from.
        val: A file to validate on. None: held out of ``train``.
        test: A file to test on. None: held out of ``train``.
        fold: Which of the ``folds`` is held out for the test.
        folds: The number of equal parts that ``train`` is cut into for that.
        val_share: The share of the rest that is held out for validation.
    """

    takes_examples = True

    def __init__(
        self,
        *,
        train: UserPath | None = None,
        val: UserPath | None = None,
        test: UserPath | None = None,
        fold: Natural = 0,
        folds: Annotated[int, Field(ge=2)] = 10,
        val_share: Annotated[float, Field(gt=0, lt=1)] = 0.1,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        if fold >= folds:
            raise UserError(f"data.fold must be from 0 to {folds - 1}, not {fold}.")
        self.files = {"train": train, "val": val, "test": test}
        self.fold, self.folds, self.val_share = fold, folds, val_share
        self._splits: dict[str, Matrices] = {}

    @abstractmethod
    def read_apart(self, split: Split) -> Matrices:
        """A validation or test split that has a file or examples of its own."""

    @abstractmethod
    def read_part(self, split: Split) -> Matrices:
        """The matrices of the training data that ``members`` gives to this split."""

    def matrices(self, split: Split) -> Matrices:
        if split not in self._splits:
            read = self.read_apart if self._is_apart(split) else self.read_part
            self._splits[split] = read(split)
        return self._splits[split]

    def size(self, split: Split) -> int:
        return len(self.matrices(split))

    def batch(self, split: Split, ids: list[int], generator: torch.Generator) -> Matrices:
        return self.matrices(split).take(ids)

    def members(self, names: Sequence[str] | np.ndarray, split: Split) -> np.ndarray:
        """The positions of a split's matrices among ``names``."""
        ranks = hash_ranks(f"{self.seed} {name}" for name in names)
        order, counts = np.argsort(ranks, kind="stable"), dict[Split, int]()
        if not self._is_apart("test"):
            folds = np.array_split(order, self.folds)
            order = np.concatenate(folds[self.fold :] + folds[: self.fold])
            counts["test"] = len(folds[self.fold])
        if not self._is_apart("val"):
            counts["val"] = share_of(len(order) - counts.get("test", 0), self.val_share)
        parts = hold_out(order, counts, "examples")
        if counts.get("test") == 0:
            raise UserError(
                f"data.train has {len(order)} examples, too few for data.fold={self.fold} to get "
                "one. Give more, or lower data.folds."
            )
        self._note(*describe_held_out(counts, len(order), "examples"))
        return parts[split]

    def _is_apart(self, split: Split) -> bool:
        return split != "train" and (split in self.examples_in_memory or bool(self.files[split]))
