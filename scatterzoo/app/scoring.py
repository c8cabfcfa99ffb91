"""Testing a model: the metrics, and their intervals."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pytorch_lightning import Callback, LightningModule, Trainer

from scatterzoo.core.evaluation import LogMetrics
from scatterzoo.core.task import Result, Task

_RESAMPLED_EXAMPLES = 2_000_000  # About a second's work,
_RESAMPLES = 200, 1000  # spread over at least and at most this many resamples.


def callbacks(model: LightningModule) -> list[Callback]:
    """What a task needs, even if it has replaced its ``configure_callbacks``."""
    return [LogMetrics()] if isinstance(model, Task) else []


def score(trainer: Trainer, model: LightningModule, data: Any, split: str) -> dict[str, float]:
    """What the model logs on a split. A task is tested on either, and gets intervals."""
    if not isinstance(model, Task):
        run = trainer.test if split == "test" else trainer.validate
        return {
            k: v for part in run(model, datamodule=data, verbose=False) for k, v in part.items()
        }
    model.evaluation_results = []
    if split == "val":
        data.setup("validate")
        data.test_dataloader = data.val_dataloader
    logged = trainer.test(model, datamodule=data, verbose=False)
    own = {key: value for part in logged for key, value in part.items() if split == "test"}
    results = model.evaluation_results
    return own | with_intervals(model, results, split) if results else own


def with_intervals(task: Task, results: Sequence[Result], split: str) -> dict[str, float]:
    """The metrics, and a 95% percentile bootstrap interval over the examples for each."""
    found = task.split_metrics(results, split)
    if len(results) < 2:
        return found
    random = np.random.default_rng(0)
    draws = [
        task.split_metrics(
            [results[i] for i in random.integers(len(results), size=len(results))], split
        )
        for _ in range(np.clip(_RESAMPLED_EXAMPLES // len(results), *_RESAMPLES))
    ]
    for key in list(found):
        if values := [draw[key] for draw in draws if math.isfinite(draw.get(key, math.nan))]:
            low, high = np.percentile(values, [2.5, 97.5]).tolist()
            found[f"ci95/{key}/low"], found[f"ci95/{key}/high"] = low, high
    return found
