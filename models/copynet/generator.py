"""From texts to texts: tokens, limits and batching around the beam search."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeVar

from torch import Tensor

from scatterzoo.core.errors import UserError
from scatterzoo.data.text.batch import Example, encode
from scatterzoo.data.text.tokens import Vocabulary, detokenize, tag_tokens, tokenize
from scatterzoo.models.copynet.figures import Trace
from scatterzoo.models.copynet.model import END, PAD, CopyNet
from scatterzoo.models.copynet.search import Hypothesis, Search, beam_search

T = TypeVar("T")

BATCH = 1000  # The most inputs that are held at a time.


class Query(NamedTuple):
    """One input to decode."""

    source: str
    tags: str
    where: str  # opens a message about it


class Prediction(NamedTuple):
    """An output and its score: the log-probability, divided by the length penalty."""

    text: str
    score: float


@dataclass
class TextGenerator:
    """Decodes with a network in evaluation mode, in memory that does not grow with the input."""

    network: CopyNet
    tokens: str
    truncate_source: int | None
    max_source_length: int
    longest_target: int

    @property
    def vocabulary(self) -> Vocabulary:
        return self.network.vocabulary

    def generate(
        self, batches: Iterable[Iterable[Query]], search: Search
    ) -> Iterator[list[Prediction]]:
        """Each query's outputs, in order. Warns at the end of whatever was cut or ignored.

        A batch is answered in full before the next is asked for.
        """
        tally, new_tags = Counter[str](), set[str]()
        for queries in batches:
            examples = [self._example(query, tally) for query in queries]
            new_tags.update(t for e in examples for t in e.tags if t not in self.vocabulary.ids)
            yield from self._decode(examples, search, tally)
        for kind, fate in (
            ("inputs", f"cut to {self.truncate_source} tokens, as in training"),
            ("outputs", "cut off at the longest allowed (model.search.max_length)"),
        ):
            if tally[kind]:
                message = f"{tally[kind]:,} of {tally['all']:,} {kind} were {fate}."
                warnings.warn(message, stacklevel=2)
        if new_tags:
            listing = " ".join(sorted(new_tags)[:10])
            warnings.warn(f"Tags that the model never saw were ignored: {listing}", stacklevel=2)

    def search(self, source: Tensor, tags: Tensor, search: Search) -> list[list[Hypothesis]]:
        """Beam search over ``source [B, S]``, a bounded number of rows at a time."""
        rows = _rows_at_once(source.shape[1], search)
        return [
            found
            for part in zip(source.split(rows), tags.split(rows), strict=True)
            for found in beam_search(self.network, *part, search, spare=self.longest_target)
        ]

    def text(self, hypothesis: Hypothesis, unknown: list[str]) -> str:
        return detokenize(self.vocabulary.spell(hypothesis.ids, unknown), self.tokens)

    def trace(self, source: Tensor, tags: Tensor, unknown: list[str], search: Search) -> Trace:
        """Decode one ``source [S]``, and find where each output token came from."""
        source, tags = source[source != PAD][None], tags[None]
        words = source.new_tensor([[*self.search(source, tags, search)[0][0].ids, END]])
        output = self.network.teacher_force(source, words, tags)
        copied = self.network.copy_probs(output, source)[0] * (source == words.T)  # [T, S]
        total = (-self.network.nll(output, source, words, "none")).exp().T  # [T, 1]
        return Trace(
            self.vocabulary.spell(source[0].tolist(), unknown),
            self.vocabulary.spell(words[0].tolist(), unknown),
            output.attention[0].cpu().numpy(),
            (copied / total).cpu().numpy(),
        )

    def _example(self, query: Query, tally: Counter[str]) -> Example:
        tokens, tags = tokenize(query.source, self.tokens), tag_tokens(query.tags)
        kept = tokens[: self.truncate_source]
        tally.update(all=1, inputs=len(kept) < len(tokens))
        if len(kept) > self.max_source_length:
            raise UserError(
                f"{query.where}: the source has {len(kept):,} tokens, and the limit is "
                f"{self.max_source_length:,}. Split it, or raise model.max_source_length."
            )
        if tags and not any(tag in self.vocabulary.ids for tag in tags):
            known = sorted(t[1:-1] for t in self.vocabulary.tokens if t[0] + t[-1] == "[]")
            raise UserError(
                f"{query.where}: the model knows none of the tags {query.tags!r}. "
                f"Join some of these with semicolons: {' '.join(known[:60])}"
            )
        return Example(kept, tags=tags)

    def _decode(
        self, examples: list[Example], search: Search, tally: Counter[str]
    ) -> list[list[Prediction]]:
        """Decode in batches of like length. An empty source has an empty output."""
        results = [[Prediction("", 0.0)] for _ in examples]
        lengths = {i: len(example.source) for i, example in enumerate(examples) if example.source}
        waiting = sorted(lengths, key=lengths.__getitem__, reverse=True)
        device = self.network.embedding.weight.device
        while waiting:
            count = _rows_at_once(lengths[waiting[0]] + 1, search)
            rows, waiting = waiting[:count], waiting[count:]
            batch = encode([examples[i] for i in rows], self.vocabulary)
            found = self.search(batch.source.to(device), batch.tags.to(device), search)
            for i, hypotheses, unknown in zip(rows, found, batch.unknown, strict=True):
                results[i] = [Prediction(self.text(h, unknown), h.score) for h in hypotheses]
                tally["outputs"] += hypotheses[0].cut
        return results


def in_batches(items: Iterable[T]) -> Iterator[list[T]]:
    stream = iter(items)
    while batch := list(islice(stream, BATCH)):
        yield batch


def _rows_at_once(length: int, search: Search) -> int:
    """Enough for about 40,000 source tokens over all hypotheses, a short one counted as 40."""
    return max(40_000 // max(length, 40) // search.width, 1)
