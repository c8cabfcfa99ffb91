"""A user's own pairs of texts: a table, two parallel files, or a Hugging Face data set."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scatterzoo.core.data import Split
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import PathOrName, Share, UserPath
from scatterzoo.core.tables import Table, read_table
from scatterzoo.core.text import read_lines
from scatterzoo.data.text.in_memory import read_examples
from scatterzoo.data.text.pairs import Pair, Pairs

if TYPE_CHECKING:
    from datasets import DatasetDict

Place = PathOrName | tuple[UserPath, UserPath]

_HUB_SPLITS = {"train": ("train",), "val": ("validation", "valid", "val", "dev"), "test": ("test",)}
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gz)")
_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".xlsx")


class Corpus(Pairs):
    """Reads a row at a time, so a corpus may be larger than memory.

    Args:
        train: A table; ``[SOURCES, TARGETS]``, two files with a text on each line; or the
            ``owner/name`` or folder of a Hugging Face data set.
        val, test: The same. Without one, the data set's own split is used, or one is held out.
        source, target: The columns to read.
        tags: A column of labels, such as ``formal;short``, that steer the output.
        subset: Which configuration of a Hugging Face data set.
        delimiter: What separates a table's cells, if it is not to be detected.
    """

    kind = "text"
    takes_examples = True

    def __init__(
        self,
        *,
        train: Place | None = None,
        val: Place | None = None,
        test: Place | None = None,
        source: str = "source",
        target: str = "target",
        tags: str | None = None,
        subset: str | None = None,
        delimiter: str | None = None,
        word_dropout: Share = 0.2,
        **common: Any,
    ) -> None:
        super().__init__(word_dropout=word_dropout, **common)
        self.places = {"train": train, "val": val, "test": test}
        self.columns = (source, tags) if tags else (source,)
        self.target, self.subset, self.delimiter = target, subset, delimiter
        self._hubs: dict[str, DatasetDict] = {}

    def _given(self, split: Split) -> bool:
        train = self.places["train"]
        if self.places[split] or split in self.examples_in_memory:
            return True
        if "train" in self.examples_in_memory:
            return False
        if train is None:
            return True
        own = self._hub(train) if isinstance(train, str) and _is_data_set(train) else ()
        return any(name in own for name in _HUB_SPLITS[split])

    def _pairs(self, split: Split) -> Iterator[Pair]:
        if split in self.examples_in_memory:
            yield from self._pairs_in_memory(split)
            return
        place = self.places[split] or self.places["train"]
        if place is None:
            raise UserError(f"There is no {split} data. Set data.{split}=FILE.")
        if isinstance(place, tuple):
            if len(self.columns) > 1:
                raise UserError("Parallel files have no column for data.tags. Use a table.")
            yield from _parallel(*place)
            return
        names = [self.target, *self.columns]
        if _is_data_set(place):
            table = self._hub_table(place, split)
        else:
            table = read_table(place, columns=names, delimiter=self.delimiter)
        for row in table:
            target, source, *tags = (row[name].strip() for name in names)
            yield Pair(source, [target], "".join(tags), where=row.where)

    def _pairs_in_memory(self, split: Split) -> Iterator[Pair]:
        source, *tags = self.columns
        names = (source, self.target, *tags)
        for pair in read_examples(self.examples_in_memory[split], split, names):
            if pair.tags and split == "train" and len(self.columns) == 1:
                # Triples need no data.tags. The model, and the tables that it later reads, do.
                self.columns, self.settings["tags"] = (source, "tags"), "tags"
            yield pair

    def _hub(self, name: str) -> DatasetDict:
        from datasets import load_dataset

        if name not in self._hubs:
            try:
                self._hubs[name] = load_dataset(
                    name, self.subset, cache_dir=str(self.cache_dir / "datasets")
                )
            except Exception as error:  # Each file format and each network fault has its own.
                raise UserError(
                    f"{name} is not a file, and could not be loaded as a Hugging Face data set: "
                    f"{error}\nCheck the path or the id, data.subset and the connection."
                ) from error
        return self._hubs[name]

    def _hub_table(self, name: str, split: Split) -> Table:
        splits = self._hub(name)
        found = [own for own in _HUB_SPLITS[split] if own in splits]
        if not found and len(splits) > 1:
            raise UserError(f"{name} has no {split} split. It has {', '.join(map(str, splits))}.")
        # Flattening gives nested fields names such as translation.en.
        rows = splits[(found or list(splits))[0]].flatten()

        def records() -> Iterator[tuple[int, list[str]]]:
            cells = (row for chunk in rows.iter(1000) for row in zip(*chunk.values(), strict=True))
            for number, row in enumerate(cells, 1):
                yield number, [_text(cell) for cell in row]

        return Table(f"{name} ({rows.split})", rows.column_names, records, unit="row")


def _is_data_set(place: str) -> bool:
    path = Path(place)
    if path.exists():
        return path.is_dir()
    return bool(_HUB_ID.fullmatch(place)) and path.suffix.lower() not in _FILE_SUFFIXES


def _text(cell: object) -> str:
    if isinstance(cell, list):  # a text stored as tokens or sentences
        return " ".join(map(_text, cell))
    return "" if cell is None else str(cell)


def _parallel(sources: Path, targets: Path) -> Iterator[Pair]:
    lines = zip_longest(read_lines(sources), read_lines(targets))
    for number, (source, target) in enumerate(lines, 1):
        if not (source or "").strip() and not (target or "").strip():
            continue
        if source is None or target is None:
            short, long = (sources, targets) if source is None else (targets, sources)
            raise UserError(
                f"{long}, line {number} has no partner, since {short} ends sooner. "
                "Parallel files must match line for line."
            )
        yield Pair(source.strip(), [target.strip()], where=f"{sources}, line {number}")
