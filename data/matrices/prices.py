"""Tables of prices, and the returns that a forecast may see."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scatterzoo.core.cells import parse_dates, parse_numbers
from scatterzoo.core.errors import UserError
from scatterzoo.core.tables import Row, Table, read_table
from scatterzoo.data.matrices.layout import check_size, is_text

YEAR = 252  # trading days
HISTORY = 3 * YEAR  # rows that a forecast sees
MAX_ASSETS = 2000
_GAP = 5  # rows for which a missing price is carried forward
_MOVES = 40  # days in the past year on which a price must have moved
_DATES = ("date", "day", "datetime", "timestamp", "time")
_ASSETS = ("asset", "ticker", "symbol")
_PRICES = ("adj close", "adjusted close", "price", "close")


@dataclass(frozen=True)
class Prices:
    """Prices, oldest first. Row ``t`` of everything derived from them uses no later row."""

    dates: np.ndarray  # [T], text
    assets: np.ndarray  # [n], text
    values: np.ndarray  # [T, n], NaN where missing
    notes: tuple[str, ...] = ()
    dated: bool = True  # False: `dates` are only labels, such as the rows' numbers

    @cached_property
    def returns(self) -> Tensor:
        """``[T, n]`` simple returns; NaN before a listing and where a gap has grown long."""
        rows = np.arange(len(self.values))[:, None]
        latest = np.maximum.accumulate(np.where(np.isnan(self.values), 0, rows))
        carried = np.take_along_axis(self.values, latest, 0)
        carried[rows - latest > _GAP] = np.nan
        returns = np.full(carried.shape, np.nan, np.float32)
        returns[1:] = carried[1:] / carried[:-1] - 1
        return torch.from_numpy(returns)

    @cached_property
    def usable(self) -> np.ndarray:
        """``[T, n]``: whether enough is known of an asset at the end of a row to forecast it."""
        returns = self.returns.numpy()
        moves = np.cumsum(np.nan_to_num(returns) != 0, 0)
        moves[YEAR:] = moves[YEAR:] - moves[:-YEAR]
        return (moves >= _MOVES) & ~np.isnan(returns)

    def history(self, row: int, assets: np.ndarray) -> Tensor:
        """``[HISTORY, assets]``: the returns up to and including ``row``, NaN before the first."""
        known = self.returns[max(row + 1 - HISTORY, 0) : row + 1, assets]
        return torch.nn.functional.pad(known, (0, 0, HISTORY - len(known), 0), value=torch.nan)

    def latest(self) -> tuple[np.ndarray, list[str]]:
        """The assets that can be forecast after the last row, and a note about the others."""
        rule = f"a price in the last {_GAP + 1} rows and {_MOVES} price changes in the last {YEAR}"
        if len(self.values) == 0 or not self.usable[-1].any():
            raise UserError(f"No asset can be forecast: that takes {rule}. Give a longer history.")
        left_out = self.assets[~self.usable[-1]].tolist()
        notes = [f"Left out, for want of {rule}: {_some(left_out)}."] if left_out else []
        return self.usable[-1].nonzero()[0], notes

    def weights(self, portfolios: Any, assets: np.ndarray) -> Tensor:
        """``[K, assets]`` from weights on all the table's assets. None means equal weights."""
        if portfolios is None:
            return torch.full((1, len(assets)), 1 / len(assets))
        weights = np.atleast_2d(np.array(portfolios, np.float32))
        if weights.shape[1:] != self.assets.shape or not np.isfinite(weights).all():
            raise UserError(
                f"Each portfolio needs {len(self.assets)} finite weights, one an asset."
            )
        if len(lost := np.setdiff1d(np.flatnonzero(weights.any(0)), assets)):
            raise UserError(
                f"A portfolio holds {self.assets[lost[0]]}, which has too few recent prices to be "
                "forecast. Give it no weight."
            )
        return torch.tensor(weights[:, assets])


def read_portfolios(path: Path, assets: np.ndarray, decimal: str | None) -> np.ndarray:
    """``[K, assets]`` from a table with a row for each portfolio. An absent weight is zero."""
    table, known = read_table(path), assets.tolist()
    if unknown := [name for name in table.columns if name not in known]:
        raise UserError(f"{table.name}: the prices have no asset {unknown[0]!r}. Correct its name.")
    given = parse_numbers(table, table.columns, decimal=decimal, allow_missing=True)
    weights = np.zeros((len(given), len(known)))
    weights[:, [known.index(name) for name in table.columns]] = np.nan_to_num(given)
    return weights


def read_prices(
    source: Path | str | Table,
    *,
    decimal: str | None,
    day_first: bool | None,
    limit: int,
    setting: str,
) -> Prices:
    """Read a table with a column for each asset, or with a row for each date and asset."""
    table = source if isinstance(source, Table) else read_table(source)
    rows = list(table)
    date = _first(table, _DATES, 0)
    asset, price = _first(table, _ASSETS, -1), _first(table, _PRICES, -1)
    if not rows or len(table.columns) < 2:
        raise UserError(f"{table.name} needs a column of dates, and prices in columns beside it.")
    notes = []
    if long := asset >= 0 and price >= 0:
        columns = [price]
        assets, column = np.unique([row[asset].strip() for row in rows], return_inverse=True)
    elif price >= 0 and ("open" in table or "volume" in table):
        raise UserError(
            f"{table.name} looks like one asset's daily quotes. Give a column of closing prices "
            "for each asset, or add a column 'ticker' that names each row's asset."
        )
    else:
        others = [k for k in range(len(table.columns)) if k != date]
        columns = [k for k in others if not is_text(rows, k)]
        if ignored := [table.columns[k] for k in sorted(set(others) - set(columns))]:
            notes.append(f"Columns of text are ignored: {_some(ignored)}.")
        assets, column = np.array([table.columns[k] for k in columns]), np.zeros(len(rows), int)
        for name in assets.tolist():
            table.find(name)  # refuses two columns of one name
    check_size(table.name, len(assets), limit, setting, "assets")

    stamps = parse_dates(rows, date, day_first=day_first)
    cells = parse_numbers(rows, columns, decimal=decimal, allow_missing=True)
    if len(bad := np.argwhere(cells <= 0)):
        row, k = rows[bad[0, 0]], columns[bad[0, 1]]
        raise UserError(
            f"{row.where}, column {table.columns[k]!r}: the price {row[k].strip()} is not above "
            "zero. Correct it, or leave the cell empty if there was no price."
        )
    days, position = np.unique(stamps.astype("datetime64[D]"), return_inverse=True)
    _refuse_repeats(rows, position * len(assets) + column, date)
    values = np.full((len(days), len(assets)), np.nan)
    if long:
        values[position, column] = cells[:, 0]
    else:
        values[position] = cells

    if not long and (steps := np.diff(position)).min(initial=1) < 0:
        order = "newest first" if (steps < 0).all() else "out of order"
        notes.append(f"The rows were {order}, and are now sorted by date.")
    if (closed := np.isnan(values).all(1)).any():
        notes.append(f"{closed.sum()} dates with no price at all are dropped.")
    dates, values = days[~closed], values[~closed]
    if len(dates) < 2:
        raise UserError(f"{table.name} has prices for fewer than two dates.")
    if (spacing := np.median(np.diff(dates).astype(int))) > 3:
        notes.append(f"Rows are {spacing:.0f} days apart, but are taken for daily prices.")
    notes += _describe_gaps(dates.astype(str), assets, values)
    return Prices(dates.astype(str), assets, values, tuple(f"{table.name}: {n}" for n in notes))


def as_prices(inputs: Any) -> Prices:
    """From an array ``[days, assets]``, oldest first, or a DataFrame with dates as its index."""
    named = hasattr(inputs, "sort_index")
    frame = inputs.sort_index() if named else inputs
    if isinstance(frame, Tensor):
        frame = frame.detach().cpu().double().numpy()
    try:
        values = np.array(frame, float)
    except (TypeError, ValueError) as error:
        raise UserError(f"Prices must be numbers, with any dates in the index ({error}).") from None
    if values.ndim != 2:
        raise UserError(f"Prices must have shape [days, assets], not {list(values.shape)}.")
    axes = (frame.index.astype(str), frame.columns) if named else map(range, values.shape)
    dates, assets = (np.array([str(label) for label in axis]) for axis in axes)
    if len(bad := np.argwhere((values <= 0) | np.isinf(values))):
        row, column = bad[0]
        raise UserError(
            f"Row {dates[row]}, column {assets[column]}: the price {values[row, column]:g} is not "
            "a finite number above zero. Use NaN where there was no price."
        )
    return Prices(dates, assets, values, dated=False)


def dated_rows(inputs: Any) -> Any:
    """Prices in memory as rows that hold their dates, or None if they are bare numbers."""
    if hasattr(inputs, "reset_index") and hasattr(inputs, "columns"):  # a DataFrame
        if inputs.index.dtype.kind not in "iu" or str(inputs.index.name).lower() in _DATES:
            return inputs.reset_index()
        bare = all(dtype.kind in "iuf" for dtype in inputs.dtypes)
        return None if bare and not {str(c).lower() for c in inputs} & set(_DATES) else inputs
    if isinstance(inputs, list | tuple):
        return inputs if not inputs or isinstance(inputs[0], Mapping) else None
    return None if isinstance(inputs, np.ndarray | Tensor) else inputs


def _first(table: Table, names: tuple[str, ...], default: int) -> int:
    return next((table.find(name) for name in names if name in table), default)


def _refuse_repeats(rows: list[Row], keys: np.ndarray, date: int) -> None:
    order = np.argsort(keys, kind="stable")
    if len(same := (np.diff(keys[order]) == 0).nonzero()[0]):
        earlier, later = rows[order[same[0]]], rows[order[same[0] + 1]]
        raise UserError(
            f"{later.where}: {later[date]} repeats the date of {earlier.where}. Keep one price a "
            "day for each asset."
        )


def _describe_gaps(dates: np.ndarray, assets: np.ndarray, values: np.ndarray) -> list[str]:
    late, ended, gaps, empty, jumps = [], [], [], [], []
    for asset, column in zip(assets.tolist(), values.T, strict=True):
        if len(known := (~np.isnan(column)).nonzero()[0]) == 0:
            empty.append(asset)
            continue
        if known[0] > 0:
            late.append(f"{asset} ({dates[known[0]]})")
        if known[-1] < len(dates) - 1:
            ended.append(f"{asset} ({dates[known[-1]]})")
        if missing := known[-1] - known[0] + 1 - len(known):
            gaps.append(f"{asset} ({missing})")
        if len(steep := (abs(np.diff(np.log(column[known]))) > np.log(3)).nonzero()[0]):
            jumps.append(f"{asset} ({dates[known[steep[0] + 1]]})")
    findings = {
        f"Listed late, and used after {_MOVES} price changes": late,
        "Prices end early, and the asset is then left out": ended,
        f"Missing prices, carried forward for up to {_GAP} rows": gaps,
        "No prices at all": empty,
        "Prices jump more than threefold, as if not adjusted for a split": jumps,
    }
    return [f"{finding}: {_some(names)}." for finding, names in findings.items() if names]


def _some(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
