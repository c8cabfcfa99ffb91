"""What every text data set shares: storage, limits, the vocabulary and batches."""

from __future__ import annotations

import mmap
import random
import tempfile
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from pydantic import Field

from scatterzoo.core.data import Data, Split
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, Share
from scatterzoo.data.text.batch import Example, encode
from scatterzoo.data.text.holdout import hold_out
from scatterzoo.data.text.tokens import SPECIALS, Vocabulary, tag_tokens, tokenize

if TYPE_CHECKING:
    from datasets import Dataset


class Pair(NamedTuple):
    """One example as text."""

    source: str
    references: list[str]  # the right outputs; training uses the first
    tags: str = ""  # such as "V;PST"
    group: str = ""  # exact match is also reported for each group
    where: str = "An example"  # opens a message about it


class Pairs(Data):
    """Sources and targets, kept on disk as memory-mapped Arrow and tokenised a batch at a time.

    Args:
        tokens: ``word`` or ``character``.
        max_vocabulary: Tokens beyond the commonest this many can only be copied.
        min_count: So can tokens seen fewer times than this.
        hide: The share of a training source's tokens that are treated as unknown.
        truncate_source: Keep only the first so many tokens, in prediction too.
        truncate_target: Train on only the first so many tokens.
        max_source_length: A source still longer than this is refused.
        max_target_length: So is a target.
    """

    columns: tuple[str, ...] = ("source",)
    """The columns that `predict` looks for in a table: the source's, then any of tags."""

    def __init__(
        self,
        *,
        tokens: Literal["word", "character"],
        max_vocabulary: Annotated[int, Field(gt=len(SPECIALS))],
        min_count: Count,
        hide: Share,
        truncate_source: Count | None,
        truncate_target: Count | None,
        max_source_length: Count,
        max_target_length: Count,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.tokens, self.hide = tokens, hide
        self.max_vocabulary, self.min_count = max_vocabulary, min_count
        self.truncate = {"source": truncate_source, "target": truncate_target}
        self.limit = {"source": max_source_length, "target": max_target_length}
        self._splits: dict[str, Dataset] = {}
        self._notes: list[str] = []

    @abstractmethod
    def _pairs(self, split: Split) -> Iterable[Pair]:
        """Read a split."""

    def _given(self, split: Split) -> bool:
        """False for a split that has to be held out of the training data."""
        return True

    def _augment(self, source: str, target: str, rng: random.Random) -> tuple[str, str]:
        """A variation of a training example."""
        return source, target

    def size(self, split: Split) -> int:
        return len(self._split(split))

    def lengths(self, split: Split) -> np.ndarray:
        # Decoder steps cost most, so the target's length sorts first.
        source, target = self._lengths(split, "source"), self._lengths(split, "target")
        return target * (source.max(initial=0) + 1) + source

    def learn_facts(self) -> dict[str, Any]:
        train = self._split("train")
        examples = (
            self._example(source, references[0], tags)
            for rows in train.iter(1000)
            for source, references, tags in zip(*map(rows.get, Pair._fields[:3]), strict=True)
        )
        texts = (example.source + example.target + example.tags for example in examples)
        vocabulary = Vocabulary.count(texts, self.max_vocabulary, self.min_count)
        return {
            "vocabulary": vocabulary.tokens,
            "tokens": self.tokens,
            "columns": list(self.columns),
            "truncate_source": self.truncate["source"],
            "longest_target": int(self._lengths("train", "target").max(initial=0)),
        }

    def use_facts(self, facts: dict[str, Any]) -> None:
        if facts["tokens"] != self.tokens:
            raise UserError(
                f"This model reads {facts['tokens']} tokens, but data.tokens is {self.tokens}. "
                f"Set data.tokens={facts['tokens']}."
            )
        super().use_facts(facts)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.facts["vocabulary"])

    def batch(self, split: Split, ids: list[int], generator: torch.Generator) -> dict[str, Any]:
        """The fields of `Encoded`, and each example's ``text``, ``references`` and ``group``."""
        rows = self._split(split)[ids]
        rng = random.Random(int(torch.randint(2**62, (), generator=generator)))
        texts = zip(
            rows["source"], (references[0] for references in rows["references"]), strict=True
        )
        pairs = [self._augment(*pair, rng) if split == "train" else pair for pair in texts]
        examples = [
            self._example(s, t, tags) for (s, t), tags in zip(pairs, rows["tags"], strict=True)
        ]
        hide = self.hide if split == "train" else 0
        return vars(encode(examples, self.vocabulary, hide=hide, rng=rng)) | {
            "text": list(zip(rows["source"], rows["tags"], strict=True)),
            "references": rows["references"],
            "group": rows["group"],
        }

    def notes(self) -> list[str]:
        return list(self._notes)

    def _split(self, split: Split) -> Dataset:
        if split in self._splits:
            return self._splits[split]
        if split != "train" and self._given(split):
            self._splits[split] = self._store(self._pairs(split), f"the {split} data")
            return self._splits[split]
        missing = [name for name in get_args(Split)[1:] if not self._given(name)]
        whole = self._store(self._pairs("train"), "the training data")
        self._splits |= hold_out(whole, missing, self.seed)
        self._notes += [
            f"With no data.{name}, {len(self._splits[name]):,} of the {len(whole):,} training "
            "examples are held out in its place."
            for name in missing
        ]
        return self._splits[split]

    def _lengths(self, split: Split, side: str) -> np.ndarray:
        column = self._split(split).select_columns(f"{side}_length").with_format("arrow")
        return np.concatenate([np.zeros(0, int), *(t[0].to_numpy() for t in column.iter(10_000))])

    def _example(self, source: str, target: str, tags: str) -> Example:
        words, most = tokenize(target, self.tokens), self.truncate["target"]
        return Example(
            tokenize(source, self.tokens)[: self.truncate["source"]],
            words[:most],
            tag_tokens(tags),
            ends=most is None or len(words) <= most,
        )

    def _store(self, pairs: Iterable[Pair], name: str) -> Dataset:
        """Check `pairs` and stream them to a nameless file, which goes when the process does."""
        import pyarrow as pa
        from datasets import Dataset

        text, number = pa.large_string(), pa.int64()
        schema = pa.schema(
            {"source": text, "references": pa.list_(text), "tags": text, "group": text}
            | {"source_length": number, "target_length": number}
        )
        rows = self._measured(pairs, name)
        try:
            self.cache_dir.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.cache_dir) as file:
                with pa.ipc.new_stream(file, schema) as writer:
                    while chunk := list(islice(rows, 1000)):
                        writer.write_table(pa.Table.from_pylist(chunk, schema))
                file.flush()
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise UserError(
                f"Cannot keep a working copy of {name} in {self.cache_dir} ({error}). "
                "Set cache_dir to a folder with room."
            ) from None
        table = pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()  # a view of the file
        return Dataset(table, fingerprint=uuid.uuid4().hex)  # or it would hash every row

    def _measured(self, pairs: Iterable[Pair], name: str) -> Iterator[dict[str, Any]]:
        cut, count = {"source": 0, "target": 0}, 0
        for pair in pairs:
            row, count = pair._asdict(), count + 1
            for side, text in (("source", pair.source), ("target", pair.references[0])):
                length = len(tokenize(text, self.tokens))
                row[f"{side}_length"] = kept = min(length, self.truncate[side] or length)
                cut[side] += kept < length
                if kept > self.limit[side]:
                    raise UserError(
                        f"{pair.where}: the {side} has {length:,} tokens, and the limit is "
                        f"{self.limit[side]:,}. Raise data.max_{side}_length, or keep only the "
                        f"start of long ones with data.truncate_{side}=N."
                    )
            yield row
        self._notes += [
            f"{number:,} of {count:,} {side}s in {name} were cut to {self.truncate[side]:,} tokens "
            f"(data.truncate_{side})."
            for side, number in cut.items()
            if number
        ]
