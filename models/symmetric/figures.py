"""The report's pictures: matrices, parity plots and pair curves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_ROWS = 200  # of a matrix that is drawn
_MOST_LABELS, _MOST_POINTS, _MOST_CURVES = 25, 5000, 10
_PREDICTED, _TRUE = "#1f6fb2", "#d95f02"


class Shown(NamedTuple):
    """A matrix to draw, or its first rows and columns."""

    name: str
    labels: Sequence[str]
    predicted: np.ndarray
    true: np.ndarray | None


class Points(NamedTuple):
    """Predicted values, and true ones if known, along one axis."""

    x: np.ndarray
    predicted: np.ndarray
    true: np.ndarray | None = None


def _panels(rows: int, columns: int, side: float) -> tuple[Figure, np.ndarray]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(side * columns + 0.5, 0.88 * side * rows + 0.2))
    figure.set_layout_engine("constrained", w_pad=0.1)
    return figure, figure.subplots(rows, columns, squeeze=False)


def matrix_figure(shown: Sequence[Shown], truth: str = "true") -> Figure:
    """Each predicted matrix above the true one, on a colour scale that fits the pairs."""
    figure, grid = _panels(1 if shown[0].true is None else 2, len(shown), 3.4)
    for column, (name, labels, *matrices) in zip(grid.T, shown, strict=True):
        limit = max(float(abs(np.triu(m, 1)).max()) for m in matrices if m is not None) or 1.0
        for axes, matrix, title in zip(column, matrices, ("predicted", truth), strict=False):
            image = axes.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit)
            axes.set_title(f"{name[:24]}: {title}", fontsize=10, parse_math=False)
            if len(labels) <= _MOST_LABELS:
                ticks = range(len(labels)), [label[:10] for label in labels]
                axes.set_xticks(*ticks, rotation=90, fontsize=6, parse_math=False)
                axes.set_yticks(*ticks, fontsize=6, parse_math=False)
            figure.colorbar(image, ax=axes, shrink=0.8, extend="both")
    return figure


def parity_figure(panels: Mapping[str, tuple[np.ndarray, np.ndarray]], log: bool = False) -> Figure:
    """For each title, predicted against true values."""
    from matplotlib.ticker import LogLocator

    figure, grid = _panels(1, len(panels), 4.2)
    for axes, (title, (predicted, true)) in zip(grid[0], panels.items(), strict=True):
        thin = slice(None, None, true.size // _MOST_POINTS + 1)
        predicted, true = predicted.ravel()[thin], true.ravel()[thin]
        if log:
            axes.set(xscale="log", yscale="log")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
                axis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        axes.scatter(true, predicted, s=6, alpha=0.5, color=_PREDICTED, linewidths=0)
        axes.plot(*[[true.min(), true.max()]] * 2, color="0.3", linewidth=0.7)
        axes.set(xlabel="true", ylabel="predicted")
        axes.set_title(title, fontsize=10, parse_math=False)
    return figure


def curve_figure(curves: Mapping[str, Points], meaning: str) -> Figure:
    """For each axis label, the pairs' predicted entries, their mean and the true mean."""
    names = [name for name, points in curves.items() if len(points.x)][:_MOST_CURVES]
    rows = 1 if len(names) <= 5 else 2
    figure, grid = _panels(rows, max(-(-len(names) // rows), 1), 2.9)
    for axes, name in zip(grid.flat, names, strict=False):
        x, predicted, true = curves[name]
        thin = slice(None, None, len(x) // _MOST_POINTS + 1)
        axes.scatter(x[thin], predicted[thin], s=3, alpha=0.25, color="0.55", linewidths=0)
        bins = np.digitize(x, np.linspace(x.min(), x.max(), 31)[1:-1])
        centres = _means(x, bins)
        axes.plot(
            centres, _means(predicted, bins), ".-", ms=3, color=_PREDICTED, label="mean predicted"
        )
        if true is not None:
            axes.plot(centres, _means(true, bins), "--", color=_TRUE, label="mean true")
        axes.set_xlabel(name[:40], parse_math=False)
    for axes in grid.flat[len(names) :]:
        axes.set_axis_off()
    for axes in grid[:, 0]:
        axes.set_ylabel(meaning, parse_math=False)
    if names:
        grid[0, 0].legend(fontsize=8, frameon=False)
    return figure


def _means(values: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """NaN for an empty bin, so that no line is drawn where there are no pairs."""
    counts = np.bincount(bins)
    return np.bincount(bins, values) / np.where(counts > 0, counts, np.nan)
