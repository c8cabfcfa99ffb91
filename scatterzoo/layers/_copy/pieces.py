"""The loss of independent decoder steps, worked through a piece of the logits at a time."""

from collections.abc import Callable, Sequence
from math import ceil, inf
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, logsigmoid
from torch.utils.checkpoint import checkpoint

from scatterzoo.layers._copy.shares import exp_, gate_and_attention, log_shares
from scatterzoo.layers._modes import is_unrecorded, traced_gradients

# A piece has enough steps to keep the matrix products efficient, and more if the logits stay small.
_PIECE_STEPS = 256
_PIECE_LOGITS = 2**20


class Steps(NamedTuple):
    """``N`` decoder steps. Everything but the vocabulary's product takes ``copy_logits``' dtype."""

    hidden: Tensor  # [N, H]
    copy_logits: Tensor  # [N, S], -inf at padding
    gate_logits: Tensor | None  # [N]
    holds_target: Tensor  # [N, S], True where the source has the step's target
    targets: Tensor  # [N]

    def map(self, fn: Callable[[Tensor], Tensor]) -> "Steps":
        gate_logits = None if self.gate_logits is None else fn(self.gate_logits)
        return Steps(
            fn(self.hidden),
            fn(self.copy_logits),
            gate_logits,
            fn(self.holds_target),
            fn(self.targets),
        )


def _pieces(steps: Steps, words: int) -> list[tuple[slice, Steps]]:
    """Cut the steps into pieces of about equal size, of which the first is the largest."""
    total = len(steps.targets)
    most = max(_PIECE_STEPS, _PIECE_LOGITS // words)
    if total <= most:
        return [(slice(None), steps)]
    size = ceil(total / ceil(total / most))
    parts = [slice(start, start + size) for start in range(0, total, size)]
    return [(part, steps.map(itemgetter(part))) for part in parts]


def traceable_losses(steps: Steps, weight: Tensor, bias: Tensor | None, counted: Tensor) -> Tensor:
    """Each step's loss, in operations that can be differentiated again, batched and compiled."""

    def losses(piece: Steps, counted: Tensor) -> Tensor:
        logits = linear(piece.hidden, weight, bias).to(piece.copy_logits.dtype)
        generated, copied = log_shares(logits, piece.copy_logits, piece.gate_logits)
        targets = piece.targets.unsqueeze(-1)
        word = targets.clamp(0, len(weight) - 1)
        routes = torch.cat([generated.gather(-1, word), copied], -1)
        routes = routes.where(torch.cat([word == targets, piece.holds_target], -1), -inf)
        return (-routes.where(counted.unsqueeze(-1), 0).logsumexp(-1)).where(counted, 0)

    pieces = _pieces(steps, len(weight))
    if len(pieces) > 1 and torch.compiler.is_compiling():
        return torch.cat(
            [
                checkpoint(losses, piece, counted[part], use_reentrant=False)
                for part, piece in pieces
            ]
        )
    return torch.cat([losses(piece, counted[part]) for part, piece in pieces])


def fused_loss(steps: Steps, weight: Tensor, bias: Tensor | None, scale: float | None) -> Tensor:
    """The summed loss times ``scale``, or each step's loss if that is None."""
    return _FusedLoss.apply(weight, bias, *steps, scale, torch.is_grad_enabled())


class _FusedLoss(torch.autograd.Function):
    """Forms the gradient in the forward pass, while each piece of the logits is still at hand.

    That needs a scalar loss, whose incoming gradient only scales the result. Otherwise the backward
    pass computes the logits again. So it does in float16, where a gradient that has not yet been
    multiplied by the loss scale would underflow.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
        *tensors, scale, recording = arguments
        ctx.scale = scale
        ctx.early = recording and scale is not None and weight.dtype != torch.float16
        wanted = ctx.needs_input_grad[:5] if ctx.early else [False] * 5
        losses, gradients = _sweep(Steps(*tensors), weight, bias, wanted, None)
        ctx.save_for_backward(weight, bias, *tensors, *gradients)
        return losses if scale is None else losses.sum() * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        weight, bias = saved[:2]
        steps, gradients = Steps(*saved[2:7]), saved[7:]
        wanted = ctx.needs_input_grad[:5]
        if ctx.scale is not None:
            grad = grad * ctx.scale
        if not is_unrecorded(grad):
            counted = torch.ones_like(steps.targets, dtype=torch.bool)

            def losses(weight: Tensor, bias: Tensor | None, *tensors: Any) -> Tensor:
                return traceable_losses(Steps(*tensors), weight, bias, counted)

            inputs = weight, bias, *steps
            gradients = traced_gradients(losses, inputs, ctx.needs_input_grad[:7], grad)[:5]
        elif ctx.early:
            gradients = [None if value is None else value * grad for value in gradients]
        else:
            _, gradients = _sweep(steps, weight, bias, wanted, grad.expand(len(steps.targets)))
        return *gradients, None, None, None, None


def _sweep(
    steps: Steps,
    weight: Tensor,
    bias: Tensor | None,
    wanted: Sequence[bool],
    grad: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Each step's loss, and the gradients of their sum weighted by ``grad`` (ones if None).

    Gradients come for those ``wanted`` of: weight, bias, hidden, copy logits and gate logits.
    """
    want_weight, want_bias, want_hidden, want_copy, want_gate = wanted
    dtype = steps.copy_logits.dtype
    pieces = _pieces(steps, len(weight))
    buffer = weight.new_empty(len(pieces[0][1].targets), len(weight))
    to_weight = to_bias = None
    losses, to_hidden, to_copy, to_gate = [], [], [], []
    for part, piece in pieces:
        logits = buffer[: len(piece.targets)]
        if bias is None:
            torch.mm(piece.hidden, weight.T, out=logits)
        else:
            torch.addmm(bias, piece.hidden, weight.T, out=logits)
        logits = logits.to(dtype)
        loss, copy, gate = _piece(logits, piece, any(wanted), None if grad is None else grad[part])
        losses.append(loss)
        to_copy.append(copy)
        to_gate.append(gate)
        if want_bias:
            to_bias = logits.sum(0) if to_bias is None else to_bias.add_(logits.sum(0))
        if want_hidden or want_weight:
            logits = logits.to(weight.dtype)
        if want_hidden:
            to_hidden.append(logits @ weight)
        if want_weight and to_weight is None:
            to_weight = (logits.T @ piece.hidden).to(dtype)
        elif to_weight is not None and weight.dtype == dtype:
            to_weight.addmm_(logits.T, piece.hidden)
        elif to_weight is not None:
            to_weight.add_(logits.T @ piece.hidden)
    by_step: list[tuple[bool, list[Any]]]
    by_step = [(want_hidden, to_hidden), (want_copy, to_copy), (want_gate, to_gate)]
    return _joined(losses), [
        to_weight,
        to_bias,
        *(_joined(parts) if want else None for want, parts in by_step),
    ]


def _joined(parts: list[Any]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _piece(
    logits: Tensor, steps: Steps, differentiate: bool, grad: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The losses, and their gradients for the copy and gate logits. ``logits`` turns into its own.

    A target is reached by ``1 + S`` routes: generated, or copied from one of the positions. The
    gradient of a logit is its route's probability before seeing the target, less that after.
    """
    targets = steps.targets.unsqueeze(-1)
    word = targets.clamp(0, logits.shape[-1] - 1)
    if steps.gate_logits is None:
        # The vocabulary enters the shared softmax as one logit, its logsumexp. Measuring all from
        # the top word's logit keeps the digits of large ones.
        top = logits.amax(-1, keepdim=True)
        log_probs = torch.log_softmax(logits, -1, out=logits)
        prior = torch.cat([-log_probs.amax(-1, keepdim=True), steps.copy_logits - top], -1)
        routes = prior.log_softmax(-1)
    else:
        log_probs = torch.log_softmax(logits, -1, out=logits)
        gate, attention = gate_and_attention(steps.gate_logits, steps.copy_logits)
        routes = torch.cat([logsigmoid(gate), attention + logsigmoid(-gate)], -1)
    routes[:, :1].add_(log_probs.gather(-1, word))
    routes = routes.where(torch.cat([word == targets, steps.holds_target], -1), -inf)
    after = routes.softmax(-1)
    losses = after.amax(-1).nan_to_num_(1.0).log_().sub_(routes.amax(-1))
    if not differentiate:
        return losses, None, None

    if grad is not None:
        after.mul_(grad.unsqueeze(-1))
    generated, copied = after[:, :1], after[:, 1:]
    if steps.gate_logits is None:
        before = prior.softmax(-1) if grad is None else prior.softmax(-1).mul_(grad.unsqueeze(-1))
        vocab_share, to_copy, to_gate = before[:, :1], before[:, 1:] - copied, None
    else:
        copy_share = copied.sum(-1, keepdim=True)
        vocab_share, to_copy = generated, attention.softmax(-1).mul_(copy_share).sub_(copied)
        to_gate = (copy_share * gate.sigmoid() - generated * (-gate).sigmoid()).squeeze(-1)
    exp_(log_probs).mul_(vocab_share).scatter_add_(-1, word, -generated)
    return losses, to_copy, to_gate
