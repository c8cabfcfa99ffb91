"""The eager CPU kernels as operators, which ``torch.compile`` calls and does not rewrite.

Its own code for a CPU scatters one number at a time. It still fuses what lies between operators.
Each operator takes a tensor, then the fields of a ``Groups``, then whatever else it needs.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from scatterzoo.layers._modes import is_compiled_for_cpu, surely
from scatterzoo.layers._scatter import fused, reductions
from scatterzoo.layers._scatter.groups import WIDE, Groups

_FIELDS = "Tensor slots, int dim, SymInt size, Tensor? counts, Tensor? order"


def make_groups(slots: Tensor, dim: int, size: int) -> Groups:
    return (CompiledGroups if is_compiled_for_cpu(slots) else Groups)(slots, dim, size)


class CompiledGroups(Groups):
    """Groups whose primitives are operators. ``accumulate`` then has the layers' own gradients."""

    __slots__ = ()

    def sum(self, values: Tensor) -> Tensor:
        return _sum(values, *self.fields())

    def spread(self, out: Tensor) -> Tensor:
        return _spread(out, *self.fields()) if out.is_floating_point() else super().spread(out)

    def accumulate(self, values: Tensor, op: str, start: float) -> Tensor:
        if not values.is_floating_point():
            return super().accumulate(values, op, start)
        return _accumulate(values, *self.fields(), op, float(start))

    def fetch(self, values: Tensor, last: Tensor) -> Tensor:
        if self.slots.ndim == 1 and surely(math.prod(values.shape[self.dim + 1 :]) >= WIDE):
            return _FetchRows.apply(values, last, self.slots, self.dim)
        return super().fetch(values, last)


class _FetchRows(torch.autograd.Function):
    """Compiled, reading every row's gradient is faster than clearing them and writing a few."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, last: Tensor, slots: Tensor, dim: int) -> Tensor:
        ctx.dim = dim
        ctx.save_for_backward(last, slots)
        return values.index_select(dim, last.clamp(min=0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        last, slots = ctx.saved_tensors
        groups = Groups(slots, ctx.dim, last.shape[0])
        won = groups.align(last[slots] == groups.positions(), grad)
        return groups.spread(grad).where(won, 0), None, None, None


def normalise(values: Tensor, groups: Groups, log: bool) -> Tensor:
    """A softmax or its logarithm. Compiled for a CPU, each pass is a single operator."""
    if not isinstance(groups, CompiledGroups):
        return (reductions.log_softmax if log else reductions.softmax)(values, groups)
    # Cached counts are saved among the fields. Then both passes share a sort, and Inductor's
    # backward pass cannot lose a size that was read from data, since it is the counts' length.
    if groups.order(values) is not None or not surely(groups.size < 2**31):
        groups.counts()
    return _normalise(values, *groups.fields(), log)


def _one_a_slot(x: Tensor, groups: Groups) -> Tensor:
    return groups.full(x, 0)


def _one_a_value(x: Tensor, groups: Groups) -> Tensor:
    count = groups.slots.shape[groups.of_slots().dim]
    return Groups(groups.slots, groups.dim, count).full(x, 0)


def _define(
    name: str,
    function: Callable[..., Tensor],
    like: Callable[[Tensor, Groups], Tensor],
    more: str = "",
) -> Any:
    """The operator for ``function(x, groups, *more)``, whose result has the shape of ``like``'s."""
    operator = torch.library.custom_op(
        f"scatterzoo::scatter_{name}",
        lambda x, *args: function(x, Groups(*args[:5]), *args[5:]).contiguous(),
        mutates_args=(),
        schema=f"(Tensor x, {_FIELDS}{more and ', '}{more}) -> Tensor",
    )
    operator.register_fake(lambda x, *args: like(x, Groups(*args[:5])))
    return operator


def _differentiate(operator: Any, gradient: Callable[..., Tensor], *keep: str) -> None:
    """Give ``operator`` the backward pass ``gradient(grad, groups, *kept, *more)``.

    ``keep`` names the tensors that it needs: the input ``x``, and ``out``.
    """

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, slots, ctx.dim, ctx.size, counts, order, *ctx.more = inputs
        ctx.save_for_backward(slots, counts, order, *[{"x": x, "out": output}[k] for k in keep])

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slots, counts, order, *kept = ctx.saved_tensors
        groups = CompiledGroups(slots, ctx.dim, ctx.size, counts, order)
        return gradient(grad, groups, *kept, *ctx.more), *[None] * (5 + len(ctx.more))

    operator.register_autograd(backward, setup_context=save)


def _any_prod_gradient(grad: Tensor, groups: Groups, values: Tensor, out: Tensor) -> Tensor:
    """Chooses as ``reductions`` does in eager code, which a compiled graph cannot."""
    if fused.can_divide(out):
        return fused.prod_gradient(grad, groups, values, out)
    return torch.func.vjp(partial(reductions.pairwise_prod, groups=groups), values)[1](grad)[0]


def _softmax_gradient(grad: Tensor, groups: Groups, out: Tensor, log: bool) -> Tensor:
    if not log:
        return fused.softmax_gradient(grad, groups, out)
    weights = out.exp()
    found = grad.addcmul(weights, groups.spread(groups.sum(grad)), value=-1)
    return found.masked_fill_(groups.spread(groups.sum(weights) == 0), 0)  # nothing but -inf


def _sum_backward(grad: Tensor, groups: Groups) -> Tensor:
    if groups.slots.ndim == 1 and grad.ndim > groups.dim + 1:  # Compiled code reads rows well.
        return grad.index_select(groups.dim, groups.slots)
    return groups.spread(grad)


def _accumulate_backward(
    grad: Tensor, groups: Groups, values: Tensor, out: Tensor, op: str, start: float
) -> Tensor:
    if op == "prod":
        return _prod_gradient(grad, *groups.fields(), values, out)
    groups.counts()  # The compiler takes these from the forward pass.
    return _extreme_gradient(grad, *groups.fields(), values, out)


def _normalise_backward(grad: Tensor, groups: Groups, out: Tensor, log: bool) -> Tensor:
    return _normalise_gradient(grad, *groups.fields(), out, log)


_sum = _define("sum", lambda x, groups: groups.sum(x), _one_a_slot)
_spread = _define("spread", lambda x, groups: groups.spread(x), _one_a_value)
_accumulate = _define(
    "accumulate",
    lambda x, groups, *how: groups.accumulate(x, *how),
    _one_a_slot,
    "str op, float start",
)
_normalise = _define("normalise", normalise, _one_a_value, "bool log")
_normalise_gradient = _define(
    "normalise_gradient", _softmax_gradient, _one_a_value, "Tensor out, bool log"
)
_extreme_gradient = _define(
    "extreme_gradient", fused.extreme_gradient, _one_a_value, "Tensor values, Tensor out"
)
_prod_gradient = _define(
    "prod_gradient", _any_prod_gradient, _one_a_value, "Tensor values, Tensor out"
)

_differentiate(_sum, _sum_backward)
_differentiate(_spread, lambda grad, groups: groups.sum(grad))
_differentiate(_accumulate, _accumulate_backward, "x", "out")
_differentiate(_normalise, _normalise_backward, "out")
