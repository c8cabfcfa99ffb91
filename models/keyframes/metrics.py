"""One video's figures, each beside those of its baselines."""

import numpy as np
import torch
from torch import Tensor

from scatterzoo.core.data import seeded
from scatterzoo.core.task import Result, mean_of
from scatterzoo.data.videos.video import Video
from scatterzoo.models.keyframes.baselines import evenly_spaced, greedy, mean_distance
from scatterzoo.models.keyframes.protocol import SUMMARY_SHARE, Judges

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


def agreement(judges: Judges, scores: np.ndarray, rivals: dict[str, np.ndarray]) -> Result:
    """How well ``scores`` agree with people, beside chance, people themselves and ``rivals``."""
    length = len(judges.video)
    even = np.zeros(length)
    even[evenly_spaced(length, max(round(SUMMARY_SHARE * length), 1)).numpy()] = 1
    draws = [judges.judge(draw) for draw in _random_scores(judges.video).numpy()]
    others = {
        "random": mean_of(draws, *draws[0]),
        "uniform": judges.judge(even),
        "human": judges.agreement(),
        **{name: judges.judge(rival) for name, rival in rivals.items()},
    }
    return judges.judge(scores) | {
        f"baseline/{name}/{key}": value
        for name, figures in others.items()
        for key, value in figures.items()
    }


def _random_scores(video: Video) -> Tensor:
    return torch.rand(_RANDOM_DRAWS, len(video), generator=seeded("random scores", video.name))
