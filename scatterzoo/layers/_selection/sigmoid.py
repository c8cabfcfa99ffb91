"""The soft mask ``sigmoid((scores - threshold) / temperature)`` that sums to ``k``."""

from math import inf, log
from typing import Any

import torch
from torch import Tensor

from scatterzoo.layers._scatter.modes import is_eager
from scatterzoo.layers._selection.ranking import comparable, edges

# Scores that span more temperatures than this are measured from the edge of the choice, not from
# their maximum. That costs a partial sort, and keeps the digits that decide the mask.
_NARROW = 32.0
_MAX_STEPS = 100


def sigmoid_mask(scores: Tensor, k: Tensor, temperature: Tensor, valid: Tensor | None) -> Tensor:
    """``scores`` and ``valid`` are ``[..., n]``, ``k`` is ``[..., 1]``, ``temperature`` is 0-d."""
    plain = is_eager(scores) or torch.compiler.is_compiling()
    return (_Mask if plain else _TransformableMask).apply(scores, k, temperature, valid)


def _solve(scores: Tensor, k: Tensor, temperature: Tensor, valid: Tensor | None) -> Tensor:
    n = scores.shape[-1]
    count = torch.full_like(k, n) if valid is None else valid.sum(-1, keepdim=True)
    scores = comparable(scores, valid)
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
    mask, spread = torch.empty_like(logits), torch.empty_like(logits)
    earlier = last = torch.full_like(at, inf)
    for _ in range(_MAX_STEPS):
        torch.sub(logits, at, out=mask).sigmoid_()
        total = mask.sum(-1, keepdim=True)
        slope = torch.addcmul(mask, mask, mask, value=-1, out=spread).sum(-1, keepdim=True)
        excess = total - k
        # Stop at the rounding error of the sum, plus that of the threshold itself.
        active = active & (excess.abs() > eps * (2 * k + slope * at.abs()))
        if not active.any():
            break
        low, high = at.where(excess > 0, low), at.where(excess < 0, high)
        rest = count - total
        step = torch.log1p(excess * count / (k * rest)) * total * rest / (count * slope)
        guess = at + step
        trusted = (guess >= low) & (guess <= high) & (2 * step.abs() <= earlier)
        moved = guess.where(trusted, (low + high) / 2).where(active, at)
        earlier, last, at = last, (moved - at).abs(), moved
        active = active & (last > 0)
    return mask


# The solver branches on values, so the compiler sees it as one opaque operation.
_compiled_solve = torch.library.custom_op("scatterzoo::sigmoid_mask", _solve, mutates_args=())
_compiled_solve.register_fake(lambda scores, k, temperature, valid: torch.empty_like(scores))


def _jacobian_times(vector: Tensor, mask: Tensor, temperature: Tensor) -> Tensor:
    """The threshold moves to keep the sum, so the Jacobian is ``diag(w) - w w' / sum(w)``."""
    slopes = torch.addcmul(mask, mask, mask, value=-1)
    total = slopes.sum(-1, keepdim=True).clamp(min=torch.finfo(mask.dtype).tiny ** 0.5)
    weighted = slopes * vector
    return torch.addcmul(weighted, slopes, -weighted.sum(-1, keepdim=True) / total) / temperature


class _Mask(torch.autograd.Function):
    """The backward pass is written in terms of the output, so it is differentiable to any order."""

    @staticmethod
    def forward(scores: Tensor, k: Tensor, temperature: Tensor, valid: Tensor | None) -> Tensor:
        solve = _compiled_solve if torch.compiler.is_compiling() else _solve
        return solve(scores.contiguous(), k, temperature, valid)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(output, inputs[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _jacobian_times(grad, *ctx.saved_tensors), None, None, None


class _TransformableMask(_Mask):
    """Adds the rules for ``torch.func`` and forward mode, which the compiler cannot trace."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(output, inputs[2])
        ctx.save_for_forward(output, inputs[2])

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Tensor | None) -> Tensor:
        return _jacobian_times(tangent, *ctx.saved_tensors)

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        def stacked(position: int) -> Tensor:
            value, dim = inputs[position], dims[position]
            return (
                value.expand(info.batch_size, *value.shape)
                if dim is None
                else value.movedim(dim, 0)
            )

        valid = None if inputs[3] is None else stacked(3)
        return _TransformableMask.apply(stacked(0), stacked(1), inputs[2], valid), 0
