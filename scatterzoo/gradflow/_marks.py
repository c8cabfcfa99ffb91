"""Remember, for each tensor, which parameters it depends on and which cuts lie behind it.

Sets of parameters and of cuts are the bits of an int, so that a union is one ``|``.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.weak import WeakIdKeyDictionary

from scatterzoo.gradflow._graph import Edge, edge_of, inputs_of
from scatterzoo.gradflow._sites import Site


class Mark(NamedTuple):
    live: int = 0  # The parameters that gradient from here would reach.
    cuts: int = 0  # The cuts that this value has come through.

    def __or__(self, other: Mark) -> Mark:
        return Mark(self.live | other.live, self.cuts | other.cuts)


class Step(NamedTuple):
    """One call of an operation."""

    op: str
    site: Site
    time: int


def bits(mask: int) -> Iterator[int]:
    return (i for i, digit in enumerate(reversed(f"{mask:b}")) if digit == "1")


def memory_of(tensor: Tensor) -> object:
    """Return an object that a tensor shares with all of its views."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


class Marks:
    """Live parameters are read from the autograd graph; cuts are handed from tensor to tensor."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.steps: dict[Node, Step] = {}  # The call that made each node.
        self._parameters: dict[Edge, int] = {}
        self._leaves: dict[int, int] = {}  # The same bits, by the id of the tensor.
        for i, parameter in enumerate(parameters):
            edge = edge_of(parameter)
            self._parameters[edge] = self._parameters.get(edge, 0) | 1 << i
            if parameter.is_leaf:
                self._leaves[id(parameter)] = self._parameters[edge]
        self._nodes: dict[Node, Mark] = {}
        self._tensors = WeakIdKeyDictionary()  # tensor -> (its cuts, the step that made it)
        self._writes = WeakIdKeyDictionary()  # memory -> (cuts written in place, the last write)
        self._latest = WeakIdKeyDictionary()  # memory -> the mark of the latest tensor on it
        self._parameter_memory = WeakIdKeyDictionary(
            {memory_of(p): None for p in parameters if p.is_leaf}
        )

    def of(self, tensor: Tensor, step: Step | None = None) -> Mark:
        """Return a tensor's mark. Nodes met for the first time are put down to ``step``."""
        cuts, made = self._tensors.get(tensor, (0, None))
        mark = Mark(cuts=cuts | self._writes.get(memory_of(tensor), (0, None))[0])
        if tensor.grad_fn is not None:
            return mark | self._of_edge((tensor.grad_fn, tensor.output_nr), step or made)
        return mark | Mark(live=self._leaves.get(id(tensor), 0))

    def set(self, tensor: Tensor, mark: Mark, step: Step, *, written: bool) -> None:
        memory = memory_of(tensor)
        if id(tensor) in self._leaves or (written and memory in self._parameter_memory):
            return  # A constraint or an update of the weights, not a step towards the loss.
        if memory not in self._parameter_memory:
            self._latest[memory] = mark
        if written:
            self._writes[memory] = (self._writes.get(memory, (0, None))[0] | mark.cuts, step)
        self._tensors[tensor] = (mark.cuts, step)
        if (node := tensor.grad_fn) in self._nodes:
            self._nodes[node] |= Mark(cuts=mark.cuts)

    def sever(self, tensor: Tensor, live: int) -> None:
        """Record that gradient from this tensor reaches only ``live``, whatever the graph says."""
        if (node := tensor.grad_fn) is not None:
            self._nodes[node] = self._nodes[node]._replace(live=live)

    def hidden_source(self, tensor: Tensor) -> Mark | None:
        """If this leaf was made unseen from a tensor that was seen, return that one's mark."""
        if tensor.is_leaf and tensor not in self._tensors and id(tensor) not in self._leaves:
            return self._latest.get(memory_of(tensor))
        return None

    def last_change(self, tensor: Tensor) -> Step | None:
        steps = (self._tensors.get(tensor), self._writes.get(memory_of(tensor)))
        return max((s[1] for s in steps if s), key=lambda step: step.time, default=None)

    def _of_edge(self, edge: Edge, step: Step | None) -> Mark:
        pending = [edge[0]]
        while pending:
            if (node := pending[-1]) in self._nodes:
                pending.pop()
                continue
            edges = inputs_of(node)
            if unknown := [source for source, _ in edges if source not in self._nodes]:
                pending += unknown
                continue
            mark = Mark()
            for source in edges:
                mark |= self._nodes[source[0]] | Mark(self._parameters.get(source, 0))
            self._nodes[node] = mark
            if step is not None:
                self.steps[node] = step
        return self._nodes[edge[0]] | Mark(self._parameters.get(edge, 0))
