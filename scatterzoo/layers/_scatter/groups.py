"""The one shape of problem that every scatter becomes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from scatterzoo.layers._scatter.modes import is_eager


class Groups(NamedTuple):
    """Sends each value along axis ``dim`` to one of ``size`` slots.

    ``slots`` is int64 and in range. It is 1-D, or has the shape of the values. The methods are the
    primitives, with PyTorch's own gradients.
    """

    slots: Tensor
    dim: int
    size: int

    def align(self, x: Tensor, like: Tensor) -> Tensor:
        """Make ``x``, which has as many axes as ``slots``, broadcast against ``like``."""
        if x.ndim == like.ndim:
            return x
        shape = [1] * like.ndim
        shape[self.dim] = x.shape[0]
        return x.view(shape)

    def expanded(self, values: Tensor) -> Tensor:
        """The slot of every single value."""
        if self.slots.ndim == values.ndim:
            return self.slots
        return self.align(self.slots, values).expand_as(values)

    def full(self, values: Tensor, fill: float) -> Tensor:
        """An output for ``values``, filled with ``fill``."""
        shape = list(values.shape)
        shape[self.dim] = self.size
        return values.new_full(shape, fill)

    def of_slots(self) -> "Groups":
        """The same groups, for values that have the shape of ``slots``."""
        return self if self.slots.ndim > 1 else Groups(self.slots, 0, self.size)

    def sum(self, values: Tensor) -> Tensor:
        return self.accumulate(values, "sum", 0)

    def accumulate(self, values: Tensor, op: str, start: float) -> Tensor:
        """Fold each group into ``start`` with a reduction of ``torch.scatter_reduce``."""
        out, slots = self.full(values, start), self.expanded(values)
        if op == "sum":
            if is_eager():
                return out.scatter_add_(self.dim, slots, values)
            return out.scatter_add(self.dim, slots, values)
        if is_eager():
            return out.scatter_reduce_(self.dim, slots, values, op)
        return out.scatter_reduce(self.dim, slots, values, op)

    def spread(self, out: Tensor) -> Tensor:
        """Give each value its slot's entry of ``out``. The adjoint of ``sum``."""
        if self.slots.ndim == 1:
            return out.index_select(self.dim, self.slots)
        return out.gather(self.dim, self.slots)

    def counts(self) -> Tensor:
        """How many values reach each slot, with as many axes as ``slots``."""
        return self.of_slots().sum(torch.ones_like(self.slots))

    def positions(self) -> Tensor:
        """Each value's position along ``dim``, in the shape of ``slots``."""
        own = self.of_slots()
        steps = torch.arange(self.slots.shape[own.dim], device=self.slots.device)
        return own.align(steps, self.slots).expand_as(self.slots)

    def last(self) -> Tensor:
        """The position of the last value to reach each slot, or -1."""
        return self.of_slots().accumulate(self.positions(), "amax", -1)

    def extreme(self, values: Tensor, op: str) -> Tensor:
        """``amax`` or ``amin`` with no gradient. An empty slot holds the dtype's far end."""
        low: float
        high: float
        if values.is_floating_point():
            low, high = -math.inf, math.inf
        elif values.dtype == torch.bool:
            low, high = False, True
        else:
            low, high = torch.iinfo(values.dtype).min, torch.iinfo(values.dtype).max
        return self.accumulate(values.detach(), op, low if op == "amax" else high)

    def dropping(self, dropped: Tensor) -> "Groups":
        """Send the ``dropped`` values to one more slot, which ``trim`` then cuts off."""
        return Groups(self.slots.masked_fill(dropped, self.size), self.dim, self.size + 1)

    def trim(self, out: Tensor) -> Tensor:
        return out.narrow(self.dim, 0, self.size).contiguous()
