"""``report.html``: one self-contained page with a run's metrics, curves and figures."""

import base64
import io
import math
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2
import torch
from matplotlib.figure import Figure
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.utilities import move_data_to_device

from scatterzoo.app.checkpoints import BestWeights
from scatterzoo.app.folder import RunFolder
from scatterzoo.app.terminal import metric_rows, number, say
from scatterzoo.core.files import atomic_write
from scatterzoo.core.task import Task

_SAVED = ("curves", "snapshots", "seconds", "cpu_seconds")
_COLUMNS = 3
_MOST_SNAPSHOTS = 32
_LOGS_A_LINE = 10  # in a run with no validations to print a line at


class Report(Callback):
    """Keeps curves, snapshots and times, prints a line at each validation, and writes the page."""

    def __init__(self, best: BestWeights) -> None:
        self.best = best
        self.curves: dict[str, list[tuple[int, float]]] = {}
        self.snapshots: list[tuple[int, Any]] = []
        self.seconds = self.cpu_seconds = 0.0
        self._outputs: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._step, self._clock = 0, (time.monotonic(), time.process_time())

    def state_dict(self) -> dict[str, Any]:
        self._count_time()
        return {key: getattr(self, key) for key in _SAVED}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update({key: state_dict[key] for key in _SAVED})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self._clock = trainer.global_step, (time.monotonic(), time.process_time())
        if self._step == 0 and not self.snapshots and isinstance(pl_module, Task):
            self._take_snapshot(pl_module, _shown(trainer, pl_module))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        for key, value in (outputs or {}).items():  # Lightning has divided the loss already.
            if isinstance(value, int | float) or (torch.is_tensor(value) and value.ndim == 0):
                scale = trainer.accumulate_grad_batches if key == "loss" else 1
                self._outputs[f"train/{key}"].append(torch.as_tensor(value).detach() * scale)
        stepped, self._step = trainer.global_step > self._step, trainer.global_step
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if stepped and (self._step % every == 0 or trainer.should_stop):
            pl_module.log("train/lr", self._record_training(trainer))
            if not trainer.enable_validation and self._step % (_LOGS_A_LINE * every) == 0:
                self._say_step(trainer, {})

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any,
        batch_idx: int, dataloader_idx: int = 0,
    ) -> None:  # fmt: skip
        first = batch_idx == dataloader_idx == 0 and not trainer.sanity_checking
        if first and isinstance(pl_module, Task):
            self._take_snapshot(pl_module, batch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        if self._outputs:
            self._record_training(trainer)
        self._record(trainer.global_step, self.best.latest)
        self._say_step(trainer, self.best.latest)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._count_time()

    def write(
        self, trainer: Trainer, folder: RunFolder, metrics: dict[str, float], **about: Any
    ) -> None:
        """``about`` gives the page its ``name``, ``hardware`` and ``notes``."""
        model, figures = trainer.lightning_module, {}
        if isinstance(model, Task) and (batch := _shown(trainer, model)) is not None:
            with model.evaluating():
                figures = model.figures(batch, self.snapshots)
        template = Path(__file__).with_name("report.html").read_text("utf-8")
        page = jinja2.Template(template, autoescape=True).render(
            **about,
            kind=model.kind if isinstance(model, Task) else type(model).__name__,
            metrics=metric_rows(metrics),
            curves=_png(_curves(self.curves, self.best)) if self.curves else None,
            figures={title: _png(figure) for title, figure in figures.items()},
            config=folder.config.read_text("utf-8"),
        )
        with atomic_write(folder.report) as partial:
            partial.write_text(page, "utf-8")

    def _say_step(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        step = trainer.global_step
        shown = {key: curve[-1][1] for key, curve in self.curves.items() if key == "train/loss"}
        shown |= {
            k: metrics[k] for k in (self.best.monitor.metric, *list(metrics)[:2]) if k in metrics
        }
        values = "  ".join(f"{key} {number(value)}" for key, value in shown.items())
        total = str(trainer.estimated_stepping_batches if trainer.state.fn == "fit" else step)
        best = self.best.monitor.metric is not None and self.best.step == step
        say(f"step {step:>{len(total)}}/{total}  {values}{'  (best)' * best}")

    def _record_training(self, trainer: Trainer) -> float:
        """Add the means since the last call to the curves. Returns the learning rate."""
        means = {key: torch.stack(v).float().mean().item() for key, v in self._outputs.items()}
        self._outputs.clear()
        rate = float(
            max(g["lr"] for optimizer in trainer.optimizers for g in optimizer.param_groups)
        )
        self._record(trainer.global_step, means | {"train/lr": rate})
        return rate

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        for key, value in metrics.items():
            self.curves.setdefault(key, []).append((step, value))

    def _take_snapshot(self, task: Task, batch: Any) -> None:
        with task.evaluating():
            snapshot = None if batch is None else task.snapshot(batch)
        if snapshot is not None:
            if len(self.snapshots) == _MOST_SNAPSHOTS:
                del self.snapshots[1::2]
            self.snapshots.append((task.trainer.global_step, move_data_to_device(snapshot, "cpu")))

    def _count_time(self) -> None:
        before, self._clock = self._clock, (time.monotonic(), time.process_time())
        self.seconds += self._clock[0] - before[0]
        self.cpu_seconds += self._clock[1] - before[1]


def _shown(trainer: Trainer, task: Task) -> Any:
    """The first validation batch, which snapshots and figures are made from."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    loader = data.val_dataloader() if data and trainer.enable_validation else None
    if not isinstance(loader, torch.utils.data.DataLoader):
        return None
    return data.transfer_batch_to_device(next(iter(loader)), task.device, 0)


def _curves(curves: dict[str, list[tuple[int, float]]], best: BestWeights) -> Figure:
    keys = [key for key in curves if "baseline/" not in key]
    keys.sort(key=lambda key: (key != "train/loss", key != best.monitor.metric, key == "train/lr"))
    rows = math.ceil(len(keys) / _COLUMNS)
    figure = Figure(figsize=(10, 2.3 * rows), layout="constrained")
    for place, key in enumerate(keys, 1):
        axes = figure.add_subplot(rows, _COLUMNS, place)
        steps, values = zip(*curves[key], strict=True)
        validated = key in best.metrics
        marker = "." if validated or len(steps) == 1 else None
        axes.plot(steps, values, color="C1" if validated else "C0", marker=marker, linewidth=1.2)
        if validated:
            axes.axvline(best.step, color="0.6", linestyle=":")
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
