"""``topk_mask`` and ``select_topk``."""

import torch
from torch import Tensor

from scatterzoo.layers._checks import check_choice, check_float, working_dtype
from scatterzoo.layers._selection.noise import perturbed_mask, with_gumbel_noise
from scatterzoo.layers._selection.ranking import hard_choice
from scatterzoo.layers._selection.sigmoid import sigmoid_mask

METHODS = ("sigmoid", "straight_through", "gumbel", "perturbed")


def topk_mask(
    scores: Tensor,
    k: int | Tensor,
    *,
    method: str = "sigmoid",
    temperature: float = 1.0,
    hard: bool = True,
    valid: Tensor | None = None,
    training: bool = False,
    generator: torch.Generator | None = None,
    samples: int = 16,
) -> Tensor:
    ranked, soft = _relax(scores, k, method, temperature, valid, training, generator, samples)
    if not hard:
        return soft.to(scores.dtype)
    k = k.unsqueeze(-1) if isinstance(k, Tensor) else k
    return (hard_choice(ranked, k, valid) + (soft - soft.detach())).to(scores.dtype)


def select_topk(
    features: Tensor,
    scores: Tensor,
    k: int,
    *,
    method: str = "sigmoid",
    temperature: float = 1.0,
    hard: bool = True,
    valid: Tensor | None = None,
    training: bool = False,
    generator: torch.Generator | None = None,
    samples: int = 16,
) -> tuple[Tensor, Tensor]:
    ranked, soft = _relax(scores, k, method, temperature, valid, training, generator, samples)
    chosen = hard_choice(ranked, k, valid)
    places = torch.arange(1, k + 1, device=scores.device).repeat(len(scores), 1)
    indices = torch.searchsorted(chosen.cumsum(-1), places)
    rows = features.gather(1, indices.unsqueeze(-1).expand(-1, -1, features.shape[-1]))
    real = torch.ones_like(chosen) if valid is None else valid
    frames = features.detach().where(real.unsqueeze(-1), 0)
    mean = frames.sum(1, keepdim=True) / real.sum(1)[:, None, None]
    nearest = (
        (torch.arange(scores.shape[1], device=scores.device) - indices.unsqueeze(-1))
        .abs()
        .argmin(1)
    )
    assignment = (nearest.unsqueeze(1) == places.unsqueeze(-1) - 1) * soft.unsqueeze(1)
    blend = assignment.to(frames.dtype) @ (frames - mean)
    return rows + (blend - blend.detach()).to(rows.dtype), indices


def _relax(scores, k, method, temperature, valid, training, generator, samples):
    check_float("scores", scores)
    check_choice("method", method, METHODS)
    scores = scores.to(working_dtype(scores.dtype))
    k = k.unsqueeze(-1).long() if isinstance(k, Tensor) else k
    if valid is not None:
        scores = scores.where(valid, 0)
    if method == "straight_through":
        return scores, scores
    heat = torch.ones((), dtype=scores.dtype, device=scores.device) * temperature
    if training and method == "perturbed":
        return perturbed_mask(scores, k, heat, valid, samples, generator)
    if training and method == "gumbel":
        scores = with_gumbel_noise(scores, k, valid, generator)
    counts = torch.zeros((*scores.shape[:-1], 1), dtype=torch.long, device=scores.device) + k
    return scores, sigmoid_mask(scores, counts, heat, valid)
