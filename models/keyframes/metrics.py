"""One video's figures, each beside those of its baselines."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from scatterzoo.core.data import seeded
from scatterzoo.core.task import Result, mean_of
from scatterzoo.data.videos.planted import PlantedBatch
from scatterzoo.data.videos.video import Video
from scatterzoo.layers import gather_nd
from scatterzoo.models.keyframes.baselines import greedy, mean_distance
from scatterzoo.models.keyframes.protocol import SUMMARY_SHARE, Evaluator
from scatterzoo.models.keyframes.resampling import evenly_spaced

_RANDOM_DRAWS = 10


def coverage(video: Video, features: Tensor, chosen: Tensor, final: bool) -> Result:
    """How near the chosen steps are to all the others. Only ``final`` runs the slower baselines."""
    choices = {"uniform": [evenly_spaced(len(video), len(chosen))]}
    if final:
        choices["random"] = list(_random_scores(video).topk(len(chosen)).indices)
        choices["greedy"] = [greedy(features, len(chosen))]
    return {"coverage": mean_distance(features, chosen)} | {
        f"baseline/{name}/coverage": float(np.mean([mean_distance(features, d) for d in draws]))
        for name, draws in choices.items()
    }


def agreement(evaluator: Evaluator, scores: np.ndarray, rivals: dict[str, np.ndarray]) -> Result:
    """How well ``scores`` agree with people, beside chance, people themselves and ``rivals``."""
    length = len(evaluator.video)
    even = np.zeros(length)
    even[evenly_spaced(length, max(round(SUMMARY_SHARE * length), 1)).numpy()] = 1
    draws = [evaluator.evaluate(draw) for draw in _random_scores(evaluator.video).numpy()]
    others = {
        "random": mean_of(draws, *draws[0]),
        "uniform": evaluator.evaluate(even),
        "human": evaluator.agreement(),
        **{name: evaluator.evaluate(rival) for name, rival in rivals.items()},
    }
    return evaluator.evaluate(scores) | {
        f"baseline/{name}/{key}": value
        for name, figures in others.items()
        for key, value in figures.items()
    }


def means(results: Sequence[Result]) -> dict[str, float]:
    """Every figure's mean over the videos, and the share by which coverage beats even spacing."""
    keys = {key: None for r in results for key, value in r.items() if isinstance(value, float)}
    found = mean_of(results, *keys)
    even = found["baseline/uniform/coverage"]
    return {**found, "coverage_gain": 1 - found["coverage"] / even if even > 1e-6 else 0.0}


def planted(batch: PlantedBatch, logits: Tensor, steps: Tensor) -> list[Result]:
    """Each sequence's recall of the planted frames by ``steps [B, k]``, and its label's fit."""
    found = gather_nd(batch.planted.float(), steps.unsqueeze(-1), batch_dims=1).sum(1)
    columns = {
        "recall": found / batch.planted.sum(1),
        "accuracy": (logits.argmax(1) == batch.labels).float(),
        "loss": F.cross_entropy(logits, batch.labels, reduction="none"),
        "baseline/random/recall": torch.full_like(found, steps.shape[1] / batch.planted.shape[1]),
        "keyframes": steps,
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _random_scores(video: Video) -> Tensor:
    return torch.rand(_RANDOM_DRAWS, len(video), generator=seeded("random scores", video.name))
