"""Validation and test splits made from the training examples."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

import numpy as np

from scatterzoo.core.data import Split
from scatterzoo.core.splits import hash_ranks, hold_out, share_of

if TYPE_CHECKING:
    from datasets import Dataset

_SHARE, _MOST = 0.1, 1000  # of the distinct sources, for each split that is held out


def hold_out_sources(
    whole: Dataset, splits: Collection[Split], seed: int
) -> dict[Split, np.ndarray]:
    """The rows of `whole` in ``train`` and in `splits`, which are among ``val`` and ``test``.

    Sources are ranked by a seeded hash, and the two ends of the ranking are held out. So the rows
    of one source stay together, and neither the order of the file nor the other split matters.
    """
    sources = (
        source for rows in whole.select_columns("source").iter(1000) for source in rows["source"]
    )
    algorithm: Any = partial(blake2b, digest_size=8)
    ranks = hash_ranks((f"{seed} {source}" for source in sources), algorithm)
    distinct = int(ranks.max(initial=-1)) + 1
    count = min(share_of(distinct, _SHARE), _MOST)
    counts = {split: count if split == "val" else -count for split in splits}
    return {
        split: np.flatnonzero(np.isin(ranks, part))
        for split, part in hold_out(np.arange(distinct), counts, "different sources").items()
    }
