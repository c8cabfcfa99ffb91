"""The one table reader: CSV, TSV, JSON Lines and Parquet, streamed, with every cell as text.

Callers convert the columns that they know with `scatterzoo.core.cells`.
"""

from __future__ import annotations

import json
import os
import re
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from scatterzoo.core._delimited import (
    Dialect,
    Record,
    column_key,
    detect_dialect,
    filled_width,
    find_header,
    has_row_names,
)
from scatterzoo.core._table_writer import TABLE_FORMATS as TABLE_FORMATS
from scatterzoo.core._table_writer import write_table
from scatterzoo.core.errors import UserError
from scatterzoo.core.streams import format_suffix
from scatterzoo.core.text import STANDARD_INPUT, display_name, looked_in, read_lines

__all__ = ["Row", "Table", "column_key", "read_table", "write_table"]

_JSON_LINES = (".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", *_JSON_LINES, *PARQUET_SUFFIXES)
"""The extensions that promise a table to read. `TABLE_FORMATS` are those that can be written."""

_HEAD_LINES = 500  # The layout is worked out from this many lines.
_CHANCE = 10  # A column of data may count this many rows by chance.
_PROOF = 100  # A column that is named as a counter need count no more.
# What pandas and R call an index that had no name, and what people call a column that counts rows.
_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?|index|level_0|__index_level_0__|\.\.\.1|row\.names")
_COUNTER = re.compile(r"X(\.\d)?|column \d+|(?i:id|idx|index|row[ _]?(id|num|number)?|n[or]\.?|#)")
_WHOLE = re.compile(r"\s*(\d{1,7})([.,]0+)?\s*")  # Eight digits may be a date.


class Table:
    """A table in a file. Each iteration reads the file afresh, one `Row` at a time.

    Attributes:
        name: What messages call the file.
        columns: The column names as written, without surrounding spaces.
        delimiter: What separates the cells; None for JSON Lines and Parquet.
    """

    def __init__(
        self,
        name: str,
        columns: Sequence[str],
        records: Callable[[], Iterator[Record]],
        *,
        delimiter: str | None = None,
        unit: str = "line",
        unnamed: Collection[int] = (),
    ) -> None:
        self.name = name
        self.columns = list(columns)
        self.delimiter = delimiter
        self._records = records
        self._unit = unit
        self._unnamed = unnamed  # The columns whose cell in the header is blank.
        self._positions: dict[str, int] = {}

    def __iter__(self) -> Iterator[Row]:
        return (Row(self, line, cells) for line, cells in self._records())

    def __contains__(self, name: str) -> bool:
        """Tell whether there is a column of this name, ignoring case and spaces."""
        return column_key(name) in self._by_key

    def find(self, name: str | int) -> int:
        """Return a column's position. Case, spaces and underscores in the name are ignored."""
        if not isinstance(name, str):
            if -len(self.columns) <= name < len(self.columns):
                return name % len(self.columns)
            raise UserError(f"{self.name} needs {name + 1} columns. {self._listing()}")
        if name not in self._positions:
            alike = self._by_key.get(column_key(name), [])
            exact = [i for i in alike if self.columns[i] == name]
            if not alike:
                raise UserError(f"{self.name} has no column {name!r}. {self._listing()}")
            if len(exact or alike) > 1:
                raise UserError(f"{self.name} has {len(alike)} columns named {name!r}. Rename one.")
            self._positions[name] = (exact or alike)[0]
        return self._positions[name]

    @cached_property
    def row_numbers(self) -> list[str]:
        """The columns that only number the rows, and so are never data.

        An index that pandas or R saved is one if it holds whole numbers, in any order. Another
        column is one if it counts the rows from 0 or 1: more than ten of them, unless it comes
        first, has no name, or has one like ``id``.
        """
        head = [cells for _, cells in islice(self._records(), _CHANCE)]
        return [name for k, name in enumerate(self.columns) if head and self._counts_rows(k, head)]

    def _counts_rows(self, k: int, head: list[list[str]]) -> bool:
        column = (cells[k] for _, cells in self._records())
        if (k == 0 and k in self._unnamed) or _INDEX.fullmatch(self.columns[k]):
            return all(map(_WHOLE.fullmatch, islice(column, _HEAD_LINES)))
        if not (start := _run(cells[k] for cells in head)):  # Spares most columns a reading.
            return False
        named = _COUNTER.fullmatch(self.columns[k])
        run = _run(islice(column, _PROOF if named and start.step > 0 else None))
        return len(run) > (2 if named or k == 0 else _CHANCE) and min(run[0], run[-1]) <= 1

    @cached_property
    def _by_key(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for i, column in enumerate(self.columns):
            positions.setdefault(column_key(column), []).append(i)
        return positions

    def _listing(self) -> str:
        more = f" and {len(self.columns) - 30} more" if len(self.columns) > 30 else ""
        return f"Its columns are {', '.join(repr(c[:60]) for c in self.columns[:30])}{more}."


def _run(cells: Iterable[str]) -> range:
    """The cells' numbers if they count up or down by one, and else an empty range."""
    run = range(0)
    for cell in cells:
        if not (whole := _WHOLE.fullmatch(cell)):
            return range(0)
        last = int(whole[1])
        first = run.start if run else last
        if abs(last - first) != len(run) or (run and abs(last - run[-1]) != 1):
            return range(0)
        run = range(first, last + 1) if first <= last else range(first, last - 1, -1)
    return run


class _Tokens(str):
    """A list of strings or numbers: JSON, so that it can be written out again, and its text."""

    text: str


@dataclass(frozen=True, slots=True)
class Row:
    """One row. ``row["price"]`` and ``row[2]`` give a cell's text.

    A list of strings or numbers gives its items joined by spaces. In ``cells`` it stays JSON.
    """

    table: Table
    line: int
    cells: list[str]

    def __getitem__(self, column: str | int) -> str:
        cell = self.cells[self.table.find(column)]
        return cell.text if isinstance(cell, _Tokens) else cell

    def __iter__(self) -> Iterator[str]:
        return iter(self.cells)

    @property
    def where(self) -> str:
        """``"file, line N"``, to open a message about this row."""
        return f"{self.table.name}, {self.table._unit} {self.line}"


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] = (),
    header: bool = True,
    delimiter: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Open a CSV, TSV, JSON Lines or Parquet file, gzipped or not. ``"-"`` is standard input.

    Args:
        path: The file. Only its first lines are read until the table is iterated.
        columns: Columns that must exist. They also help to find the header below a title.
            With ``header=False`` they name the first columns, in order.
        header: Whether a CSV or TSV file has a row of column names.
        delimiter: What separates the cells, if it is not to be detected.
        encoding: The text's encoding, if it is not to be detected.
    """
    name, suffix = display_name(path), format_suffix(path)
    source = Path(path).expanduser()
    if suffix in PARQUET_SUFFIXES:
        table = _parquet(source, name)
    elif str(path) == STANDARD_INPUT or source.is_fifo():
        table = _from_pipe(path, columns, header, delimiter, encoding)
    else:
        lines = partial(read_lines, path, encoding=encoding)
        table = _text_table(lines, name, suffix, columns, header, delimiter)
    for column in columns:
        table.find(column)
    return table


_Lines = Callable[[], Iterator[str]]


def _from_pipe(
    path: str | os.PathLike[str],
    columns: Sequence[str],
    header: bool,
    delimiter: str | None,
    encoding: str | None,
) -> Table:
    """A pipe can be read only once, so keep a copy for as long as the table lives."""
    descriptor, copy = tempfile.mkstemp(prefix="scatterzoo-")
    lines = partial(read_lines, copy, encoding="utf-8")
    weakref.finalize(lines, os.unlink, copy)
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.writelines(line + "\n" for line in read_lines(path, encoding=encoding))
    return _text_table(lines, display_name(path), "", columns, header, delimiter)


def _text_table(
    lines: _Lines,
    name: str,
    suffix: str,
    columns: Sequence[str],
    header: bool,
    delimiter: str | None,
) -> Table:
    head = list(islice(lines(), _HEAD_LINES))
    first = next((line.strip() for line in head if line.strip()), None)
    if first is None:
        raise UserError(f"{name} is empty.")
    if suffix in (*_JSON_LINES, ".json") or re.fullmatch(r'\{\s*".*\}', first):
        return _json_lines(lines, name, columns)
    return _delimited(lines, head, name, suffix, columns, header, delimiter)


def _delimited(
    lines: _Lines,
    head: list[str],
    name: str,
    suffix: str,
    columns: Sequence[str],
    header: bool,
    delimiter: str | None,
) -> Table:
    skip = 0  # Rows that start on this line or above it are not data.
    if declared := re.fullmatch(r'"?sep=(.)"?', head[0]):  # Excel's way to name the delimiter.
        delimiter, skip, head = delimiter or declared[1], 1, ["", *head[1:]]
    if delimiter is None:
        dialect = detect_dialect(head, suffix, columns if header else ())
    elif len(delimiter := delimiter.replace("\\t", "\t")) == 1:
        dialect = Dialect.of(head, delimiter)
    else:
        raise UserError(f"The delimiter must be one character, not {delimiter!r}.")
    # With no good row among the first lines, read on: either one ends there, or its fault is told.
    records = (r for r in dialect.records(lines(), name) if r[0] > skip and filled_width(r[1]))
    sample = dialect.sample(head) or list(islice(records, 1))
    if not sample:
        raise UserError(f"{name} is empty.")

    if header:
        skip, names = find_header(sample, columns)
        below = [cells for line, cells in sample if line > skip]
        if below and has_row_names(head[skip - 1], dialect.delimiter, len(names), below):
            names = ["", *names]
        kept = [  # Drop columns that are wholly blank.
            i
            for i, title in enumerate(names)
            if title.strip() or any(i < len(cells) and cells[i].strip() for cells in below)
        ]
    else:
        widths = [len(cells) for _, cells in sample]
        width = min(max(widths, key=widths.count), max(filled_width(cells) for _, cells in sample))
        names, kept = [*columns, *[""] * width], list(range(width))
    width, named = kept[-1] + 1, set(kept)

    def rows() -> Iterator[Record]:
        for line, cells in dialect.records(lines(), name):
            filled = filled_width(cells)
            if line <= skip or not (filled or len(cells) == width == 1):
                continue
            if len(cells) < width or filled > width:
                advice = "Quote a cell that holds one." if filled > width else "Add the missing."
                raise UserError(
                    f"{name}, line {line}: expected {width} cells separated by "
                    f"{dialect.delimiter!r}, found {len(cells)}. {advice}"
                )
            if len(kept) < width and any(cells[i].strip() for i in range(width) if i not in named):
                raise UserError(f"{name}, line {line}: a value in a column that has no name.")
            yield line, cells if len(cells) == len(kept) else [cells[i] for i in kept]

    titles = [names[i].strip() or f"column {i + 1}" for i in kept]
    unnamed = {k for k, i in enumerate(kept) if header and not names[i].strip()}
    return Table(name, titles, rows, delimiter=dialect.delimiter, unnamed=unnamed)


def _json_lines(lines: _Lines, name: str, required: Sequence[str]) -> Table:
    def objects() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(lines(), 1):
            if not line.strip():
                continue
            try:  # Numbers keep their spelling, but for those inside a list or an object.
                value = json.loads(line, parse_int=str, parse_float=str, parse_constant=str)
            except (ValueError, RecursionError):
                value = None
            if not isinstance(value, dict):
                raise UserError(
                    f"{name}, line {number}: not a JSON object. JSON Lines holds one whole "
                    'object on each line, such as {"source": "text"}.'
                )
            if nested := [key for key, cell in value.items() if isinstance(cell, list | dict)]:
                typed = json.loads(line)
                value.update({key: typed[key] for key in nested})
            yield number, value

    names: dict[str, str] = {}  # Each spelling of a key, and the column that it belongs to.
    by_key: dict[str, str] = {}
    for _, value in islice(objects(), _HEAD_LINES):
        for key in (key for key in value if key not in names):
            alike = by_key.setdefault(column_key(key), key)
            names[key] = key if alike in value else alike
    columns = list(dict.fromkeys(names.values()))

    def rows() -> Iterator[Record]:
        for number, value in objects():
            cells = {names.get(k) or by_key.get(column_key(k), k): v for k, v in value.items()}
            for column in required:
                if column not in cells and column_key(column) not in map(column_key, cells):
                    raise UserError(f"{name}, line {number}: the key {column!r} is missing.")
            yield number, [_as_text(cells.get(column)) for column in columns]

    return Table(name, [column.strip() for column in columns], rows)


def _parquet(path: Path, name: str) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def unreadable(error: Exception) -> UserError:
        return UserError(f"{name} is cut off, damaged or not Parquet ({error}).")

    if not path.is_file():
        raise UserError(f"{name} does not exist or is not a file{looked_in(path)}.")
    try:
        columns = [  # pandas stores an unnamed index as a column of its own, which may hold dates.
            field.name
            for field in pq.read_schema(path)
            if not (field.name.startswith("__index_level_") and pa.types.is_integer(field.type))
        ]
    except (pa.ArrowException, OSError) as error:
        raise unreadable(error) from None

    def rows() -> Iterator[Record]:
        number = 0
        try:
            with pq.ParquetFile(path) as file:
                for batch in file.iter_batches(batch_size=4096, columns=columns):
                    for cells in zip(*(c.to_pylist() for c in batch.columns), strict=True):
                        number += 1
                        yield number, [_as_text(cell) for cell in cells]
        except (pa.ArrowException, OSError) as error:
            raise unreadable(error) from None

    return Table(name, [column.strip() for column in columns], rows, unit="row")


def _as_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, list) and all(type(item) in (str, int, float) for item in value):
        tokens = _Tokens(json.dumps(value, ensure_ascii=False))
        tokens.text = " ".join(map(str, value))
        return tokens
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)
