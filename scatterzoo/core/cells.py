"""Turn the text of a table's column into numbers or dates.

``1,234`` and ``01/02/2024`` each have two readings. The rest of the column usually tells which is
meant, so conversion takes a column at a time, and stops where nothing tells.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, time

import numpy as np

from scatterzoo.core.errors import UserError
from scatterzoo.core.tables import Row

__all__ = ["parse_dates", "parse_numbers"]

_MISSING = {"", "-", "–", "—", ".", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
_DECIMAL_NAMES = {".": ".", "point": ".", ",": ",", "comma": ","}
_CURRENCY = "$€£¥₹ \xa0\u202f"
_PLAIN = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d\d?)?")


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    separator = f"[{thousands} '’\xa0\u202f\u2009]"
    grouped = rf"[1-9]\d{{0,2}}(?:{separator}\d{{2,3}})*{separator}\d{{3}}"
    return re.compile(rf"(?:(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_YEAR_LAST = re.compile(r"(\d\d?)([/.-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?!\d),?(.*)")


def is_missing(text: str) -> bool:
    """Tell whether a cell of a numeric column stands for no value: empty, NA, null and the like."""
    return text.strip().casefold() in _MISSING


def parse_numbers(
    rows: Iterable[Row],
    column: str | int | Sequence[str | int],
    *,
    decimal: str | None = None,
    allow_missing: bool = False,
) -> np.ndarray:
    """Convert a column to float64: ``[rows]``, or ``[rows, columns]`` for a list of columns.

    Args:
        rows: A `Table`, or some of its rows.
        column: A name or position, or a list of them.
        decimal: ``"point"`` or ``"comma"`` (or the mark itself): the user's ``data.decimal``.
            By default it is worked out from the column, then from the other columns.
        allow_missing: Give NaN for a missing value. Otherwise one is an error.
    """
    rows = list(rows)
    if decimal is not None and decimal not in _DECIMAL_NAMES:
        raise UserError(f"data.decimal must be point or comma, not {decimal!r}.")
    mark = _DECIMAL_NAMES.get(decimal or "")
    if isinstance(column, str | int):
        return _number_column(rows, column, mark, allow_missing)
    values = np.empty((len(rows), len(column)))
    for i, one in enumerate(column):
        values[:, i] = _number_column(rows, one, mark, allow_missing)
    return values


def _number_column(
    rows: list[Row], column: str | int, mark: str | None, allow_missing: bool
) -> np.ndarray:
    texts = [row[column] for row in rows]
    if rows and rows[0].table.delimiter is None and all(map(_PLAIN.fullmatch, texts)):
        mark = "."  # JSON and Parquet numbers have one spelling, whatever the setting.
    mark = mark or _decimal_mark(rows, column, texts)
    values = np.full(len(rows), np.nan)
    for i, text in enumerate(texts):
        if (value := _number(text, mark)) is not None:
            values[i] = value
        elif not is_missing(text):
            problem = "is not a finite number"
            if _number(text, "," if mark == "." else ".") is not None:
                name = "point" if mark == "." else "comma"
                problem = f"does not fit the column's decimal {name} (see data.decimal)"
            raise _bad_cell(rows[i], column, problem)
        elif not allow_missing:
            raise _bad_cell(rows[i], column, "is a missing value. Fill it in or remove the row")
    return values


def _number(text: str, mark: str) -> float | None:
    if mark == "." and _PLAIN.fullmatch(text):
        return float(text)
    text = text.strip().replace("−", "-").replace("–", "-").strip(_CURRENCY)
    sign = -1.0
    if text.startswith("(") and text.endswith(")"):
        text = text[1:-1]
    elif text.startswith("-"):
        text = text[1:]
    elif text.endswith("-"):
        text = text[:-1]
    else:
        sign, text = 1.0, text.removeprefix("+")
    if not _NUMBER[mark].fullmatch(text := text.strip(_CURRENCY)):
        return None
    value = sign * float(re.sub(rf"[^\deE+\-{mark}]", "", text).replace(",", "."))
    return value if math.isfinite(value) else None


def _telling_mark(texts: Iterable[str]) -> str | None:
    """Return the decimal mark of the first number that can be read in only one way."""
    for text in texts:
        point, comma = _number(text, "."), _number(text, ",")
        if (point is None) != (comma is None):
            return "." if comma is None else ","
    return None


def _decimal_mark(rows: list[Row], column: str | int, texts: list[str]) -> str:
    if mark := _telling_mark(texts):
        return mark
    doubtful = next((i for i, t in enumerate(texts) if _number(t, ".") != _number(t, ",")), None)
    if doubtful is None:
        return "."
    if mark := _telling_mark(cell for row in rows for cell in row.cells):
        return mark
    # Spreadsheets that write 1.234 for a thousand and more separate cells with semicolons.
    if rows[0].table.delimiter != ";" and not any("," in text for text in texts):
        return "."
    text = texts[doubtful]
    raise _bad_cell(
        rows[doubtful],
        column,
        f"is {_number(text, '.'):g} with data.decimal=point and {_number(text, ','):g} with "
        "data.decimal=comma, and no other cell tells which. Set one of the two",
    )


def parse_dates(
    rows: Iterable[Row], column: str | int, *, day_first: bool | None = None
) -> np.ndarray:
    """Convert a column to ``datetime64[s]``. Times with a UTC offset are converted to UTC.

    Args:
        rows: A `Table`, or some of its rows.
        column: A name or position.
        day_first: Whether 01/02/2024 is in February: the user's ``data.day_first``. By default
            it is worked out from the column.
    """
    rows = list(rows)
    if day_first is None:
        day_first = _day_first(rows, column)
    dates = []
    for row in rows:
        try:
            dates.append(_date(row[column].strip(), day_first))
        except (ValueError, OverflowError):
            problem = "is not a date. Write it as 2024-01-31"
            if _YEAR_LAST.fullmatch(row[column].strip()):
                first = "day" if day_first else "month"
                problem = f"is not a date with the {first} first (see data.day_first)"
            raise _bad_cell(row, column, problem) from None
    if any(date.time() != time() for date in dates):  # Plain days keep their date in any zone.
        dates = [date.astimezone(UTC) if date.tzinfo else date for date in dates]
    return np.array([date.replace(tzinfo=None) for date in dates], dtype="datetime64[s]")


def _day_first(rows: list[Row], column: str | int) -> bool:
    doubtful = None
    for row in rows:
        if match := _YEAR_LAST.fullmatch(row[column].strip()):
            first, second = int(match[1]), int(match[3])
            if max(first, second) > 12:
                return first > 12
            if first != second and doubtful is None:
                doubtful = row
    if doubtful is not None:
        raise _bad_cell(
            doubtful,
            column,
            "could have the day or the month first, and no other row tells which. "
            "Set data.day_first=true or data.day_first=false",
        )
    return False


def _date(text: str, day_first: bool) -> datetime:
    from dateutil import parser

    if match := _YEAR_LAST.fullmatch(text):
        first, _, second, year, rest = match.groups()
        day, month = (first, second) if day_first else (second, first)
        year = year if len(year) == 4 else str(datetime.strptime(year, "%y").year)
        text = f"{year}-{int(month):02}-{int(day):02}{rest}"
    if re.fullmatch(r"[\d,]*\.?\d*", text) and not re.fullmatch(r"\d{8}", text):
        raise ValueError("A bare number, such as a spreadsheet's day count, has no fixed meaning.")
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    # dateutil takes what the text lacks from the default, and swaps a month over 12 with the day.
    date = parser.parse(text, default=datetime(4, 1, 1))
    year_first = re.match(r"\d{4}[/.-](\d\d?)\b", text)
    if date.year == 4 or (year_first and int(year_first[1]) != date.month):
        raise ValueError("No year, or no such month.")
    return date


def _bad_cell(row: Row, column: str | int, problem: str) -> UserError:
    name = row.table.columns[row.table.find(column)]
    return UserError(f"{row.where}, column {name!r}: {row[column][:60]!r} {problem}.")
