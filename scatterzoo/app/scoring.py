"""Scoring a split: each example's result, the metrics, and their intervals."""

import math
from collections.abc import Sequence

import numpy as np
from rich.console import Console
from rich.progress import Progress

from scatterzoo.app import hardware
from scatterzoo.core.batches import evaluation_batches
from scatterzoo.core.data import Data, Split
from scatterzoo.core.task import Result, Task

_RESAMPLED_EXAMPLES = 2_000_000  # About a second's work, spread over 200 to 1,000 resamples.


def assess(task: Task, data: Data, split: Split, *, final: bool) -> list[Result]:
    """Every example's result, once and in order, on every rank."""
    rank, ranks = hardware.ranks()
    console = Console(stderr=True)
    hidden = not (final and rank == 0 and console.is_terminal)
    found: dict[int, Result] = {}
    with task.evaluating(), Progress(console=console, transient=True, disable=hidden) as bar:
        row = bar.add_task(split, total=data.size(split) / ranks)
        for ids, batch in evaluation_batches(data, split, rank, ranks):
            results = task.assess(task.transfer_batch_to_device(batch, task.device), final=final)
            found.update(zip(ids, results, strict=True))
            bar.advance(row, len(ids))
    for part in hardware.gather(found):
        found.update(part)
    return [found[i] for i in sorted(found)]


def metrics(task: Task, results: Sequence[Result], split: Split) -> dict[str, float]:
    return {
        key if split == "test" and key.startswith("baseline/") else f"{split}/{key}": float(value)
        for key, value in task.summarize(results).items()
    }


def with_intervals(task: Task, results: Sequence[Result], split: Split) -> dict[str, float]:
    """The metrics, and a 95% percentile bootstrap interval over the examples for each."""
    found = metrics(task, results, split)
    if len(results) < 2:
        return found
    random = np.random.default_rng(0)
    draws = [
        metrics(task, [results[i] for i in random.integers(len(results), size=len(results))], split)
        for _ in range(min(max(_RESAMPLED_EXAMPLES // len(results), 200), 1000))
    ]
    for key in list(found):
        if values := [draw[key] for draw in draws if math.isfinite(draw.get(key, math.nan))]:
            low, high = np.percentile(values, [2.5, 97.5]).tolist()
            found[f"ci95/{key}/low"], found[f"ci95/{key}/high"] = low, high
    return found
