"""Holding validation and test examples out of the training data.

A data set puts its examples in an order that its seed fixes, and `hold_out` deals them out.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from scatterzoo.core.data import Split, seeded
from scatterzoo.core.errors import UserError


def hash_ranks(
    keys: Iterable[str], algorithm: Callable[[bytes], Any] = hashlib.sha256
) -> np.ndarray:
    """Each key's rank by its hash, whatever the order of the keys. Equal keys share a rank."""
    digests = (algorithm(key.encode(errors="surrogateescape")).digest() for key in keys)
    size = algorithm(b"").digest_size
    return np.unique(np.fromiter(digests, f"S{size}"), return_inverse=True)[1]


def shuffled(count: int, *keys: int | str) -> np.ndarray:
    """The numbers below ``count``, in an order that depends only on ``keys``."""
    return torch.randperm(count, generator=seeded(*keys)).numpy()


def share_of(count: int, share: float) -> int:
    """How many of ``count`` examples a split takes: at least one."""
    return max(round(share * count), 1)


def hold_out(order: ArrayLike, counts: Mapping[Split, int], unit: str) -> dict[Split, np.ndarray]:
    """Deal ``order`` out: each split in turn takes its count, and ``train`` takes the rest.

    A negative count takes from the end. ``unit`` is what is dealt, such as ``"videos"``.
    """
    rest = np.asarray(order)
    if counts and sum(map(abs, counts.values())) >= len(rest):
        raise UserError(
            f"data.train has {len(rest)} {unit}, too few to hold some out. Give more, or set "
            f"{' and '.join(f'data.{split}' for split in sorted(counts, reverse=True))}."
        )
    parts: dict[Split, np.ndarray] = {}
    for split, count in counts.items():
        head, tail = rest[:count], rest[count:]
        parts[split], rest = (tail, head) if count < 0 else (head, tail)
    return {**parts, "train": rest}


def describe_held_out(counts: Mapping[Split, int], total: int, unit: str) -> list[str]:
    """A note on each split that took its count from the ``total`` in the training data."""
    return [
        f"With no data.{split}, {counts[split]:,} of the {total:,} training {unit} are held out in "
        "its place."
        for split in sorted(counts, reverse=True)
        if counts[split]
    ]
