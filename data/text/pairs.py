"""What every text data set shares: storage, limits, the vocabulary and batches."""

from __future__ import annotations

import random
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, get_args

import numpy as np
import torch
from pydantic import Field

from scatterzoo.core.data import Data, Split
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, PathOrName, Share
from scatterzoo.core.splits import describe_held_out
from scatterzoo.data.text.batch import Example, encode
from scatterzoo.data.text.holdout import hold_out_sources
from scatterzoo.data.text.storage import WorkingCopy
from scatterzoo.data.text.subwords import Subwords
from scatterzoo.data.text.tokens import (
    MAX_SOURCE_LENGTH,
    SPECIALS,
    Unit,
    Vocabulary,
    tag_tokens,
    tokenize,
)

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
        tokens: ``word``, ``space`` (for text that is tokenised already) or ``character``.
        tokenizer: The id, folder or file of a Hugging Face tokenizer that cuts the text instead.
        max_vocabulary: Tokens beyond the commonest this many can only be copied.
        min_count: So can tokens seen fewer times than this.
        word_dropout: The share of a training source's tokens that are treated as unknown.
        truncate_source: Keep only the first so many tokens, in prediction too.
        truncate_target: Train on only the first so many tokens.
        max_source_length: A source still longer than this is refused.
        max_target_length: So is a target.
        eval_batch_tokens: About the most tokens in a validation or test batch.
    """

    columns: tuple[str, ...] = ("source",)
    """The columns that `predict` looks for in a table: the source's, then any of tags."""

    def __init__(
        self,
        *,
        tokens: Unit = "word",
        tokenizer: PathOrName | None = None,
        max_vocabulary: Annotated[int, Field(gt=len(SPECIALS))] = 20_000,
        min_count: Count = 1,
        word_dropout: Share = 0.0,
        truncate_source: Count | None = None,
        truncate_target: Count | None = None,
        max_source_length: Count = MAX_SOURCE_LENGTH,
        max_target_length: Count = 1024,
        eval_batch_tokens: Count = 65_536,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.tokens, self._tokenizer_name = tokens, tokenizer
        self.word_dropout, self.eval_batch_tokens = word_dropout, eval_batch_tokens
        self.max_vocabulary, self.min_count = max_vocabulary, min_count
        self.truncate = {"source": truncate_source, "target": truncate_target}
        self.limit = {"source": max_source_length, "target": max_target_length}
        self._stored: dict[Split, tuple[WorkingCopy, np.ndarray | None]] = {}  # None: all its rows
        self._splits: dict[Split, Dataset] = {}

    @abstractmethod
    def _pairs(self, split: Split) -> Iterable[Pair]:
        """Read a split."""

    def _given(self, split: Split) -> bool:
        """False for a split that has to be held out of the training data."""
        return True

    def _augment(self, source: str, target: str, rng: random.Random) -> tuple[str, str]:
        """A variation of a training example."""
        return source, target

    def has_split(self, split: Split) -> bool:
        """``data.val=false`` holds nothing out, not even for a test."""
        if self.settings.get(split) is False:
            return False
        return split != "test" or self.has_split("val") or self._given(split)

    def size(self, split: Split) -> int:
        return len(self._split(split))

    def lengths(self, split: Split) -> np.ndarray:
        # Decoder steps cost most, so the target's length sorts first.
        source, target = self._lengths(split, "source"), self._lengths(split, "target")
        return target * (source.max(initial=0) + 1) + source

    def eval_batch_limits(self, split: Split) -> np.ndarray:
        tokens = self._lengths(split, "source") + self._lengths(split, "target") + 2
        return self.eval_batch_tokens // tokens

    def learn_metadata(self) -> dict[str, Any]:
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
        } | ({"subwords": self._unit.definition} if isinstance(self._unit, Subwords) else {})

    def use_metadata(self, metadata: dict[str, Any]) -> None:
        if metadata["tokens"] != self.tokens:
            raise UserError(
                f"This model reads {metadata['tokens']} tokens, but data.tokens is {self.tokens}. "
                f"Set data.tokens={metadata['tokens']}."
            )
        if subwords := metadata.get("subwords"):
            self._unit = Subwords(subwords)
        elif self._tokenizer_name:
            raise UserError("This model was trained with no tokenizer. Set data.tokenizer=null.")
        super().use_metadata(metadata)

    @cached_property
    def _unit(self) -> Unit | Subwords:
        return Subwords.load(self._tokenizer_name) if self._tokenizer_name else self.tokens

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.model_metadata["vocabulary"])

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
        dropout = self.word_dropout if split == "train" else 0
        return vars(encode(examples, self.vocabulary, word_dropout=dropout, rng=rng)) | {
            "text": list(zip(rows["source"], rows["tags"], strict=True)),
            "references": rows["references"],
            "group": rows["group"],
        }

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_splits": {}}  # Another process opens them again.

    def _split(self, split: Split) -> Dataset:
        if split not in self._stored:
            self._read(split)
        if split not in self._splits:
            copy, rows = self._stored[split]
            whole = copy.open()
            self._splits[split] = whole if rows is None else whole.select(rows, keep_in_memory=True)
        return self._splits[split]

    def _read(self, split: Split) -> None:
        if not self.has_split(split):
            raise UserError(f"This run has no {split} data. Set data.{split}=FILE.")
        if split != "train" and self._given(split):
            self._stored[split] = self._store(split), None
            return
        missing = [
            name for name in get_args(Split)[1:] if self.has_split(name) and not self._given(name)
        ]
        copy = self._store("train")
        if not self.has_split("val"):
            self._notes.append(
                "With data.val=false, every row trains and the last weights are kept."
            )
        if not missing:
            self._stored["train"] = copy, None
            return
        whole = copy.open()
        parts = hold_out_sources(whole, missing, self.seed)
        self._stored |= {name: (copy, rows) for name, rows in parts.items()}
        counts = {name: len(parts[name]) for name in missing}
        self._notes += describe_held_out(counts, len(whole), "examples")

    def _lengths(self, split: Split, side: str) -> np.ndarray:
        column = self._split(split).select_columns(f"{side}_length").with_format("arrow")
        return np.concatenate([np.zeros(0, int), *(t[0].to_numpy() for t in column.iter(10_000))])

    def _example(self, source: str, target: str, tags: str) -> Example:
        words, most = tokenize(target, self._unit), self.truncate["target"]
        return Example(
            tokenize(source, self._unit)[: self.truncate["source"]],
            words[:most],
            tag_tokens(tags),
            ends=most is None or len(words) <= most,
        )

    def _store(self, split: Split) -> WorkingCopy:
        """Check a split's pairs, and stream them to disk."""
        import pyarrow as pa

        name = "the training data" if split == "train" else f"the {split} data"
        text, number = pa.large_string(), pa.int64()
        schema = pa.schema(
            {"source": text, "references": pa.list_(text), "tags": text, "group": text}
            | {"source_length": number, "target_length": number}
        )
        rows = self._measured(self._pairs(split), name, split == "train")
        try:
            return WorkingCopy.write(rows, schema, self.cache_dir)
        except OSError as error:
            raise UserError(
                f"Cannot keep a working copy of {name} in {self.cache_dir} ({error}). "
                "Set cache_dir to a folder with room."
            ) from None

    def _measured(
        self, pairs: Iterable[Pair], name: str, training: bool
    ) -> Iterator[dict[str, Any]]:
        cut, count, blank = {"source": 0, "target": 0}, 0, 0
        for pair in pairs:
            row, count = pair._asdict(), count + 1
            for side, text in (("source", pair.source), ("target", pair.references[0])):
                length = len(tokenize(text, self._unit))
                row[f"{side}_length"] = kept = min(length, self.truncate[side] or length)
                cut[side] += kept < length
                if kept > self.limit[side]:
                    raise UserError(
                        f"{pair.where}: the {side} has {length:,} tokens, and the limit is "
                        f"{self.limit[side]:,}. Raise data.max_{side}_length, or keep only the "
                        f"start of long ones with data.truncate_{side}=N."
                    )
            blank += not row["target_length"]
            yield row
        if training and 0 < blank == count:
            raise UserError(
                f"{pair.where}: the target is blank, as are all {count:,} in {name}. Fill them in, "
                "or check which column is read as the target."
            )
        if blank:
            self._notes.append(f"{blank:,} of {count:,} targets in {name} are blank.")
        self._notes += [
            f"{number:,} of {count:,} {side}s in {name} were cut to {self.truncate[side]:,} tokens "
            f"(data.truncate_{side})."
            for side, number in cut.items()
            if number
        ]
