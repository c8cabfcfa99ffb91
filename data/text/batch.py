"""Examples to padded tensors, each with its own extension of the vocabulary."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from scatterzoo.data.text.tokens import END, PAD, UNK, Vocabulary


@dataclass
class Example:
    """A tokenised source, its target, and tags that steer the output but cannot be copied."""

    source: list[str]
    target: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    ends: bool = True  # False for a truncated target, which must not teach the model to stop


@dataclass
class Encoded:
    """A batch of ids. Id ``len(vocabulary) + k`` in row ``b`` is the word ``unknown[b][k]``."""

    source: Tensor  # [B, S], each row closed by END
    target: Tensor  # [B, T], likewise
    tags: Tensor  # [B, F]
    unknown: list[list[str]]


def encode(
    examples: Sequence[Example],
    vocabulary: Vocabulary,
    *,
    word_dropout: float = 0.0,
    rng: random.Random | None = None,
) -> Encoded:
    """Number a batch. A target word that is neither known nor in its source becomes UNK.

    On average a share `word_dropout` of each source's words are treated as unknown, on both sides.
    That teaches copying even when the vocabulary holds every training word.
    """
    known = vocabulary.ids
    sources, targets, tags, unknowns = [], [], [], []
    for example in examples:
        words = dict.fromkeys(example.source)
        if word_dropout and rng:
            rate = rng.uniform(0, 2 * word_dropout)  # some examples stay whole, some lose many
            unknown = [word for word in words if word not in known or rng.random() < rate]
        else:
            unknown = [word for word in words if word not in known]
        own = {word: i for i, word in enumerate(unknown, start=len(vocabulary))}
        sources.append([own.get(word) or known[word] for word in example.source] + [END])
        target = [own.get(word) or known.get(word, UNK) for word in example.target]
        targets.append(target + [END] * example.ends)
        tags.append([known[tag] for tag in example.tags if tag in known])
        unknowns.append(unknown)
    return Encoded(_pad(sources), _pad(targets), _pad(tags), unknowns)


def _pad(rows: list[list[int]]) -> Tensor:
    padded = np.full((len(rows), max(map(len, rows), default=0)), PAD, dtype=np.int64)
    for row, ids in zip(padded, rows, strict=True):
        row[: len(ids)] = ids
    return torch.from_numpy(padded)
