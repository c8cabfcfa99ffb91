"""Prediction from files: one result for each input, in order, a batch at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, tee
from queue import Queue
from threading import Thread
from typing import Any, TypeVar

from scatterzoo.core.errors import UserError
from scatterzoo.core.streams import as_path, text_output
from scatterzoo.core.tables import Table, read_table, write_table
from scatterzoo.core.text import display_name, read_lines
from scatterzoo.models.copynet.generator import BATCH, Prediction, Query, in_batches

T = TypeVar("T")

_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq")


def parse(value: str | Sequence[str], tagged: bool, where: str) -> Query:
    """Read one input. For a model with tags it is a pair, or a line that ends in its tags."""
    if isinstance(value, str) and not (tagged and value.strip()):
        return Query(value.strip(), "", where)
    if isinstance(value, str):
        fields = value.strip().split("\t") if "\t" in value.strip() else value.rsplit(None, 1)
    else:
        fields = list(value) if isinstance(value, Sequence) else []
    if not tagged or len(fields) < 2 or not all(isinstance(field, str) for field in fields):
        form = "a source and then its tags, such as 'walk V;PST'" if tagged else "a string"
        raise UserError(f"{where}: this model needs {form}, but got {str(value)[:80]!r}.")
    return Query(fields[0].strip(), fields[-1], where)


def predict_file(
    decode: Callable[[Iterable[list[Query]]], Iterator[list[Prediction]]],
    input: str,
    output: str | None,
    *,
    columns: Sequence[str],
    table: bool | None,
    delimiter: str | None,
    n_best: int,
) -> None:
    """Write lines for lines; a table if either file is one, or for more than the best output."""
    table = _is_table(input) if table is None else table
    if table:
        rows = _open_table(input, columns, delimiter)
        names = rows.columns
        entries = (
            (
                row.cells,
                Query(row[columns[0]].strip(), "".join(row[c] for c in columns[1:]), row.where),
            )
            for row in rows
        )
    else:
        names, name, tagged = list(columns), display_name(input), len(columns) > 1
        lines = enumerate(read_lines(input), 1)
        parsed = (parse(line, tagged, f"{name}, line {number}") for number, line in lines)
        entries = ((list(query[: len(columns)]), query) for query in parsed)
    live = not table and as_path(input) is None and as_path(output) is None
    originals, batches = tee(_as_they_arrive(entries) if live else in_batches(entries))
    results = decode([query for _, query in batch] for batch in batches)

    if not table and n_best == 1 and not _is_table(output):
        del originals  # or it would hold every line
        with text_output(output) as file:
            file.writelines(" ".join(found[0].text.splitlines()) + "\n" for found in results)
        return
    ranks = ["", *(f"_{rank}" for rank in range(2, n_best + 1))]
    added = [field + rank for rank in ranks for field in ("prediction", "score")]
    while set(added) & set(names):  # Never hide a column of the input.
        added = [f"new_{name}" for name in added]
    outputs = (
        [*cells, *islice([*(x for p in found for x in p), *[None] * len(added)], len(added))]
        for found, (cells, _) in zip(results, chain.from_iterable(originals), strict=True)
    )
    write_table(output, [*names, *added], outputs)


def _as_they_arrive(items: Iterable[T]) -> Iterator[list[T]]:
    """Batches of the items that are already waiting. Flushes standard output before each wait.

    A thread does the reading, since Windows cannot poll a pipe.
    """
    waiting: Queue[Any] = Queue(BATCH)

    def read() -> None:
        try:
            for item in items:
                waiting.put(item)
            waiting.put(StopIteration())
        except Exception as error:
            waiting.put(error)

    Thread(target=read, daemon=True).start()
    while True:
        sys.stdout.flush()
        batch = [waiting.get()]
        batch += [waiting.get() for _ in range(min(waiting.qsize(), BATCH - 1))]
        end = batch.pop() if isinstance(batch[-1], Exception) else None
        yield batch
        if isinstance(end, StopIteration):
            return
        if end is not None:
            raise end


def _open_table(path: str, columns: Sequence[str], delimiter: str | None) -> Table:
    try:
        return read_table(path, columns=columns, delimiter=delimiter)
    except UserError as error:
        if "has no column" not in str(error):
            raise
        advice = "Name the sources' column with column=NAME, or read plain lines with table=false."
        raise UserError(f"{error} {advice}") from None


def _is_table(path: str | None) -> bool:
    return str(path).lower().removesuffix(".gz").endswith(_TABLES)
