"""``report.html``: one self-contained page with a run's metrics, curves and figures."""

import base64
import io
import math
import warnings
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from scatterzoo.app import hardware
from scatterzoo.app.folder import RunFolder
from scatterzoo.app.state import State
from scatterzoo.app.terminal import metric_rows
from scatterzoo.app.validation import Validation
from scatterzoo.core.files import atomic_write

_COLUMNS = 3


def write(
    folder: RunFolder,
    name: str,
    validation: Validation,
    metrics: dict[str, float],
    notes: list[str],
) -> None:
    task, state = validation.task, validation.state
    with task.evaluating():
        figures = task.figures(validation.shown, state.snapshots)
    figures = {"Learning curves": _curves(state, validation.monitor.metric), **figures}
    template = Path(__file__).with_name("report.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        name=name,
        kind=task.kind,
        hardware=hardware.describe(task.device),
        metrics=metric_rows(metrics),
        notes=notes,
        figures={title: _png(figure) for title, figure in figures.items()},
        config=folder.config.read_text("utf-8"),
    )
    with atomic_write(folder.path / "report.html") as partial:
        partial.write_text(page, "utf-8")


def _curves(state: State, watched: str) -> Figure:
    keys = [key for key in state.curves if "baseline/" not in key]
    keys.sort(key=lambda key: (key != "train/loss", key != watched, key == "train/lr"))
    rows = math.ceil(len(keys) / _COLUMNS)
    figure = Figure(figsize=(10, 2.3 * rows), layout="constrained")
    for place, key in enumerate(keys, 1):
        axes = figure.add_subplot(rows, _COLUMNS, place)
        steps, values = zip(*state.curves[key], strict=True)
        validated = key.startswith("val/")
        axes.plot(steps, values, "C1.-" if validated else "C0-", linewidth=1.2)
        if validated:
            axes.axvline(state.best_step, color="0.6", linestyle=":")
        if key != "train/lr" and min(values) > 0 and max(values) > 30 * min(values):
            axes.set_yscale("log")
        axes.set_title(key, fontsize=10, parse_math=False)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("step (dotted: the weights that were kept)", fontsize=9)
    return figure


def _png(figure: Figure) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        figure.savefig(buffer, format="png", dpi=100)
    return base64.b64encode(buffer.getvalue()).decode()
