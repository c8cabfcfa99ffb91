"""Prediction from files: one result for each input, in order, a thousand inputs at a time."""

from __future__ import annotations

import gzip
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, tee
from pathlib import Path

from scatterzoo.core.errors import UserError
from scatterzoo.core.files import atomic_write
from scatterzoo.core.tables import Table, read_table, write_table
from scatterzoo.core.text import display_name, read_lines
from scatterzoo.models.copynet.writer import Prediction, Query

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
    decode: Callable[[Iterable[Query]], Iterator[list[Prediction]]],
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
    originals, queries = tee(entries)
    results = decode(query for _, query in queries)

    if not table and n_best == 1 and not _is_table(output):
        del originals  # or it would hold every line
        _write_lines(output, (" ".join(found[0].text.splitlines()) for found in results))
        return
    ranks = ["", *(f"_{rank}" for rank in range(2, n_best + 1))]
    added = [field + rank for rank in ranks for field in ("prediction", "score")]
    while set(added) & set(names):  # Never hide a column of the input.
        added = [f"new_{name}" for name in added]
    outputs = (
        [*cells, *islice([*(x for p in found for x in p), *[None] * len(added)], len(added))]
        for found, (cells, _) in zip(results, originals, strict=True)
    )
    write_table(output, [*names, *added], outputs)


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


def _write_lines(output: str | None, lines: Iterable[str]) -> None:
    if output in (None, "-"):
        sys.stdout.writelines(line + "\n" for line in lines)
        return
    path = Path(str(output)).expanduser()
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with atomic_write(path) as partial, opener(partial, "wt", encoding="utf-8") as file:
            file.writelines(line + "\n" for line in lines)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror or error}.") from error
