"""Validating during training, and keeping the best weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor

from scatterzoo.app import hardware, schema, scoring
from scatterzoo.app.state import State
from scatterzoo.core.batches import evaluation_batches
from scatterzoo.core.data import Data
from scatterzoo.core.errors import UserError, nearest
from scatterzoo.core.task import Task

_MOST_SNAPSHOTS = 32


def _copy(tensors: dict[str, Tensor], device: torch.device | str) -> dict[str, Tensor]:
    return {name: tensor.detach().to(device, copy=True) for name, tensor in tensors.items()}


class Validation:
    """Scores the weights, or their moving average, and keeps the best in ``state``."""

    def __init__(
        self, task: Task, data: Data, state: State, monitor: schema.Monitor, decay: float
    ) -> None:
        self.task, self.data, self.state = task, data, state
        self.monitor, self.decay = monitor, decay
        self._shown = next(evaluation_batches(data, "val"))[1]
        self._judge_patience()  # It may have been raised on resuming.

    @property
    def shown(self) -> Any:
        """The batch that snapshots and figures are made from."""
        return move_data_to_device(self._shown, self.task.device)

    def update_average(self) -> None:
        if not self.decay:
            return
        current = self.task.state_dict()
        if not self.state.average:
            self.state.average = _copy(current, self.task.device)
        # A short memory at first, so that the random start is soon forgotten.
        decay = min(self.decay, self.state.step / (self.state.step + 9))
        for name, average in self.state.average.items():
            if average.is_floating_point():
                average.lerp_(current[name], 1 - decay)
            else:
                average.copy_(current[name])

    def run(self) -> dict[str, float]:
        state = self.state
        with self._averaged():
            hardware.share_buffers(self.task)
            results = scoring.assess(self.task, self.data, "val", final=False)
            metrics = scoring.metrics(self.task, results, "val")
            gain = self._gain(metrics)
            state.stale = 0 if gain > 0 else state.stale + 1
            if gain >= 0:  # Of equals the later wins: the loss may still have fallen.
                state.best_weights = _copy(self.task.state_dict(), "cpu")
                state.best_metrics, state.best_step = metrics, state.step
            self.take_snapshot()
        self._judge_patience()
        return metrics

    def rehearse(self) -> None:
        """Find a fault in the metrics, or a misspelt monitor, before training starts."""
        with self.task.evaluating():
            results = self.task.assess(self.shown, final=False)
        if self.monitor.metric not in scoring.metrics(self.task, results, "val"):
            # It may be a metric that needs examples from another batch.
            batches = evaluation_batches(self.data, "val")
            with self.task.evaluating():
                results = [r for _, b in batches for r in self.task.assess(b, final=False)]
            self._gain(scoring.metrics(self.task, results, "val"))

    def take_snapshot(self) -> None:
        with self.task.evaluating():
            snapshot = self.task.snapshot(self.shown)
        if snapshot is not None:
            snapshots = self.state.snapshots
            if len(snapshots) == _MOST_SNAPSHOTS:
                del snapshots[1::2]
            snapshots.append((self.state.step, move_data_to_device(snapshot, "cpu")))

    def _judge_patience(self) -> None:
        self.state.finished_early = self.state.stale >= (self.monitor.patience or math.inf)

    def _gain(self, metrics: dict[str, float]) -> float:
        key = self.monitor.metric
        if key not in metrics:
            raise UserError(f"monitor.metric={key} is not measured. {nearest(key, metrics)}")
        value, best = metrics[key], self.state.best_metrics.get(key, math.nan)
        if math.isnan(best):
            return math.inf
        return best - value if self.monitor.mode == "min" else value - best

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        if not self.state.average:
            yield
            return
        current = _copy(self.task.state_dict(), self.task.device)
        self.task.load_state_dict(self.state.average)
        try:
            yield
        finally:
            self.task.load_state_dict(current)
