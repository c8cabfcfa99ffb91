"""Which examples make each batch: a function of the seed, the step and the rank alone."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from scatterzoo.core.data import Data, Split, derive_seed, seeded
from scatterzoo.core.errors import UserError

_POOL = 32  # Batches that are sorted by length together: little padding, and still well mixed.


def _size(data: Data, split: Split) -> int:
    if (size := data.size(split)) == 0:
        raise UserError(
            f"The {split} split has no examples. Give more data, or check data.{split}."
        )
    return size


class TrainingBatches:
    """An endless sequence of batches. Each epoch is a new shuffle, dealt out among the ranks."""

    def __init__(self, data: Data, seed: int, rank: int = 0, ranks: int = 1) -> None:
        self.data, self.seed, self.rank, self.ranks = data, seed, rank, ranks
        self.size = _size(data, "train")
        self.per_epoch = math.ceil(self.size / (data.batch_size * ranks))
        self._epoch, self._plan = -1, list[np.ndarray]()

    def __getitem__(self, number: int) -> Any:
        generator = seeded(self.seed, "batch", number, self.rank)
        return self.data.batch("train", self.ids(number), generator)

    def ids(self, number: int) -> list[int]:
        epoch, position = divmod(number, self.per_epoch)
        if epoch != self._epoch:
            self._epoch, self._plan = epoch, self._shuffle(epoch)
        return self._plan[position * self.ranks + self.rank].tolist()

    def _shuffle(self, epoch: int) -> list[np.ndarray]:
        random = np.random.default_rng(derive_seed(self.seed, "order", epoch))
        count = self.per_epoch * self.ranks
        # Batches differ in size by one at most. Examples repeat only if a rank would get none.
        order = np.resize(random.permutation(self.size), max(self.size, count))
        if (lengths := self.data.lengths("train")) is not None:
            pools = np.arange(len(order)) // (_POOL * self.data.batch_size)
            order = order[np.lexsort((np.asarray(lengths)[order], pools))]
        batches = np.array_split(order, count)
        return [batches[i] for i in random.permutation(count)]


def evaluation_batches(
    data: Data, split: Split, rank: int = 0, ranks: int = 1
) -> Iterator[tuple[list[int], Any]]:
    """This rank's share of a split, as ``(ids, batch)``. No batch depends on the ranks' number."""
    size, lengths = _size(data, split), data.lengths(split)
    order = np.arange(size) if lengths is None else np.argsort(lengths, kind="stable")
    plan = np.split(order, range(data.eval_batch_size, size, data.eval_batch_size))
    for number in range(rank, len(plan), ranks):
        ids = plan[number].tolist()
        yield ids, data.batch(split, ids, seeded(data.seed, split, number))
