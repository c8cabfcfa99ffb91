"""Validation and test splits made from the training examples."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from scatterzoo.core.errors import UserError

if TYPE_CHECKING:
    from datasets import Dataset

_SHARE, _MOST = 0.1, 1000  # of the distinct sources, for each split that is held out


def hold_out(whole: Dataset, splits: Collection[str], seed: int) -> dict[str, Dataset]:
    """Part `whole` into ``train`` and `splits`, which are among ``val`` and ``test``.

    Sources are ranked by a seeded hash, and the two ends of the ranking are held out. So the rows
    of one source stay together, and neither the order of the file nor the other split matters.
    """
    if not splits:
        return {"train": whole}
    sources = (
        source for rows in whole.select_columns("source").iter(1000) for source in rows["source"]
    )
    digests = (hashlib.blake2b(f"{seed} {s}".encode(), digest_size=8).digest() for s in sources)
    distinct, rank = np.unique(np.fromiter(digests, "S8"), return_inverse=True)
    if len(distinct) <= len(splits):
        raise UserError(
            f"data.train has {len(distinct)} different sources, too few to hold some out. "
            f"Give more, or set {' and '.join(f'data.{split}' for split in splits)}."
        )
    count = min(max(round(_SHARE * len(distinct)), 1), _MOST)
    ends = {"val": rank < count, "test": rank >= len(distinct) - count}
    masks = {split: ends[split] for split in splits}
    masks["train"] = ~np.any(list(masks.values()), axis=0)
    return {name: whole.select(np.flatnonzero(m), keep_in_memory=True) for name, m in masks.items()}
