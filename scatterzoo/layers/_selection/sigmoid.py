"""The soft mask ``sigmoid((scores - threshold) / temperature)`` that sums to ``k``."""

from math import inf, log
from typing import Any

import torch
from torch import Tensor

from scatterzoo.layers._modes import is_eager
from scatterzoo.layers._selection.ranking import comparable, edges

# Scores that span more temperatures than this are measured from the edge of the choice, not from
# their maximum. That costs a partial sort, and keeps the digits that decide the mask.
_NARROW = 32.0
_MAX_STEPS = 100


def sigmoid_mask(scores: Tensor, k: Tensor, temperature: Tensor, valid: Tensor | None) -> Tensor:
    """``scores`` and ``valid`` are ``[..., n]``, ``k`` is ``[..., 1]``, ``temperature`` is 0-d."""
    if not (is_eager(scores) and scores.detach().sum().isfinite()):
        scores = comparable(scores, None)  # so that an infinite score gets no gradient
    if is_eager(scores) or torch.compiler.is_compiling():
        return _Mask.apply(scores, k, temperature, valid)
    return _with_derivatives(
        _opaque_solve(scores.detach(), k, temperature, valid), scores, temperature
    )


def _solve(scores: Tensor, k: Tensor, temperature: Tensor, valid: Tensor | None) -> Tensor:
    n = scores.shape[-1]
    count = torch.full_like(k, n) if valid is None else valid.sum(-1, keepdim=True)
    scores = comparable(scores.contiguous(), valid)
    top = scores.amax(-1, keepdim=True)
    filled = scores if valid is None else scores.where(valid, top)
    span = ((top - filled.amin(-1, keepdim=True)) / temperature).nan_to_num(0.0)
    margin = log(n) + 1  # This far beyond the scores, the whole row's sum is out by less than 1.

    if span.max() <= _NARROW:
        logits = scores.sub_(top).div_(temperature)
        total = logits if valid is None else logits.where(valid, 0)
        start = total.sum(-1, keepdim=True) / count - torch.logit(k.to(scores.dtype) / count)
        low = -span - margin
    else:
        last_in, first_out = edges(scores, int(k.max()) if k.min() == k.max() else k)
        logits = scores.sub_(last_in).add_(last_in / 2 - first_out / 2).div_(temperature)
        start = torch.zeros_like(top)
        low = start - margin

    free = (k > 0) & (k < count)
    mask = _newton(logits, k, count, start, low, torch.full_like(low, margin), free)
    if not free.all():
        mask = mask.where(free, (k > 0).to(mask.dtype))
    if top.isnan().any():
        mask.masked_fill_(top.isnan(), torch.nan)
    return mask if valid is None else mask.masked_fill_(~valid, 0)


def _newton(
    logits: Tensor, k: Tensor, count: Tensor, at: Tensor, low: Tensor, high: Tensor, active: Tensor
) -> Tensor:
    """Return ``sigmoid(logits - t)`` for the ``t`` between ``low`` and ``high`` where it sums to k.

    Newton's method runs on the log-odds of the mask's mean, which is close to linear in ``t``.
    A step that would leave the bracket, or that is not half the last but one, bisects instead.
    """
    k, count = k.to(logits.dtype), count.to(logits.dtype)
    eps = torch.finfo(logits.dtype).eps
    mask, scratch = torch.empty_like(logits), torch.empty_like(logits)
    earlier_step = last_step = last_error = torch.full_like(at, inf)
    for _ in range(_MAX_STEPS):
        torch.sub(logits, at, out=mask).sigmoid_()
        slope = torch.addcmul(mask, mask, mask, value=-1, out=scratch).sum(-1, keepdim=True)
        # Whole and fractional parts are summed apart, so that a large k does not swamp the excess.
        whole = torch.round(mask, out=scratch).sum(-1, keepdim=True)
        excess = whole - k - scratch.sub_(mask).sum(-1, keepdim=True)
        # Stop at the rounding error of the threshold. Rounding the mask itself can leave an error
        # that grows with k, so within that, stop as soon as a step fails to halve it.
        error, noise = excess.abs(), eps * (slope * (2 + at.abs()) + 4)
        stalled = (error <= noise + eps * k) & (2 * error > last_error)
        active, last_error = active & (error > noise) & ~stalled, error
        if not active.any():
            break
        low, high = at.where(excess > 0, low), at.where(excess < 0, high)
        total, rest = k + excess, count - k - excess
        step = torch.log1p(excess * count / (k * rest)) * total * rest / (count * slope)
        guess = at + step
        trusted = (guess >= low) & (guess <= high) & (2 * step.abs() <= earlier_step)
        moved = guess.where(trusted, (low + high) / 2).where(active, at)
        earlier_step, last_step, at = last_step, (moved - at).abs(), moved
        active = active & (last_step > 0)
    return mask


# The solver branches on values, so the compiler and vmap see it as one operation.
_opaque_solve = torch.library.custom_op("scatterzoo::sigmoid_mask", _solve, mutates_args=())
_opaque_solve.register_fake(lambda scores, k, temperature, valid: scores.new_empty(scores.shape))


@_opaque_solve.register_vmap
def _solve_batch(info: Any, dims: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
    def stacked(position: int) -> Tensor:
        value, dim = inputs[position], dims[position]
        return value.expand(info.batch_size, *value.shape) if dim is None else value.movedim(dim, 0)

    valid = None if inputs[3] is None else stacked(3)
    return _opaque_solve(stacked(0), stacked(1), inputs[2], valid), 0


def _slopes(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The sigmoid's slope at each score, and each row's sum of them, which is safe to divide by."""
    slopes = torch.addcmul(mask, mask, mask, value=-1)
    return slopes, slopes.sum(-1, keepdim=True).clamp(min=torch.finfo(mask.dtype).tiny ** 0.5)


class _Mask(torch.autograd.Function):
    """The threshold moves to keep the sum, so for slopes w the Jacobian is diag(w) - w w' / sum(w).

    The backward pass is written in terms of the output, so it is differentiable to any order.
    """

    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, k: Tensor, temperature: Tensor, valid: Tensor | None
    ) -> Tensor:
        solve = _opaque_solve if torch.compiler.is_compiling() else _solve
        mask = solve(scores, k, temperature, valid)
        ctx.save_for_backward(mask, temperature)
        return mask

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mask, temperature = ctx.saved_tensors
        slopes, total = _slopes(mask)
        weighted = slopes * grad
        mean = weighted.sum(-1, keepdim=True) / total
        return torch.addcmul(weighted, slopes, -mean) / temperature, None, None, None


def _with_derivatives(solved: Tensor, scores: Tensor, temperature: Tensor) -> Tensor:
    """Give a solved mask its derivatives in plain operations, for ``torch.func`` and forward mode.

    A custom ``jvp`` would not do: PyTorch drops it silently when forward mode is nested. Newton
    steps from the solution change no value, and three make derivatives exact to the seventh order.
    """

    def moved_by(change: Tensor) -> Tensor:  # sigmoid(logit(solved) + change)
        growth = solved * change.expm1()
        return (solved + growth) / (1 + growth)

    change = (scores - scores.detach()).where(scores.isfinite(), 0) / temperature
    for _ in range(3):
        mask = moved_by(change)
        change = change - (mask - solved).sum(-1, keepdim=True) / _slopes(mask)[1]
    return moved_by(change)
