"""Hand-written backward passes for eager autograd, which allocate one large tensor each.

When a backward pass is itself differentiated or batched, it does the same sums out of place.
"""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from scatterzoo.layers._scatter.groups import Groups
from scatterzoo.layers._scatter.modes import is_plain_backward


class ScatterExtreme(Function):
    """``amax`` or ``amin`` of each group, 0 for an empty one. Ties share the gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, groups: Groups, op: str) -> Tensor:
        out = groups.extreme(values, op)
        out.masked_fill_(groups.align(groups.counts() == 0, out), 0)
        ctx.save_for_backward(values, out, groups.slots)
        ctx.layout = groups[1:]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        values, out, slots = ctx.saved_tensors
        groups = Groups(slots, *ctx.layout)
        won = groups.spread(out.detach()).eq_(values.detach())
        ties = groups.sum(won).masked_fill_(groups.align(groups.counts() == 0, out), 1)
        share = groups.spread(grad / ties)
        return (won.mul_(share) if is_plain_backward(grad) else won * share), None, None
