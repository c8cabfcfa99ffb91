"""New inflection examples, made by changing the stem that a lemma shares with its form.

The idea is from Anastasopoulos and Neubig 2019. Here the new characters are drawn to fit their
neighbours, so that a vowel tends to replace a vowel, in any script.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import lru_cache

_KEEP_FIRST, _KEEP_LAST = 1, 2  # a stem's edges decide which affix it takes


class Hallucinator:
    """Learns from `lemmas` which characters occur between which."""

    def __init__(self, lemmas: Iterable[str]) -> None:
        self._between: dict[tuple[str, str], list[str]] = defaultdict(list)
        for lemma in lemmas:
            for left, middle, right in zip(lemma, lemma[1:], lemma[2:], strict=False):
                if middle.isalpha():
                    self._between[left, right].append(middle)

    def __call__(self, lemma: str, form: str, rate: float, rng: random.Random) -> tuple[str, str]:
        """Redraw a share `rate` of the stem's inner letters, alike in `lemma` and `form`."""
        new_lemma, new_form = list(lemma), list(form)
        for i, j in _inner_stem(lemma, form):
            if rng.random() < rate:
                choices = self._between.get((new_lemma[i - 1], new_lemma[i + 1]))
                if choices:
                    new_lemma[i] = new_form[j] = rng.choice(choices)
        return "".join(new_lemma), "".join(new_form)


@lru_cache(maxsize=20_000)
def _inner_stem(lemma: str, form: str) -> list[tuple[int, int]]:
    """The positions, in each word, of the letters well inside the runs that both have."""
    blocks = SequenceMatcher(None, lemma, form, autojunk=False).get_matching_blocks()
    return [
        (i + k, j + k)
        for i, j, size in blocks
        for k in range(_KEEP_FIRST, size - _KEEP_LAST)
        if lemma[i + k].isalpha()
    ]
