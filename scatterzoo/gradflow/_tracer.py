"""Watch a forward pass, and note each place where a value loses its gradient."""

from __future__ import annotations

from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from scatterzoo.gradflow import _hints, _sites
from scatterzoo.gradflow._allow import is_allowed
from scatterzoo.gradflow._calls import is_differentiable, operation, tensors_in
from scatterzoo.gradflow._custom import is_overridden
from scatterzoo.gradflow._marks import Mark, Marks, Step, bits
from scatterzoo.gradflow._non_finite import ValueWatch, fault_of, has_infinite_constant
from scatterzoo.gradflow._sites import Site
from scatterzoo.gradflow._state import Snapshot

_ZERO_GRADIENT = {"round", "floor", "ceil", "trunc", "sign", "floor_divide", "heaviside"}
_ZERO_GRADIENT |= {"bernoulli", "poisson", "normal"}
_VALUE_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_NO_VALUES = {"size", "dim", "numel", "len", "requires_grad", "share_memory"}
_TO_NUMBERS = {"item", "tolist", "float", "int", "index", "bool", "complex"}
_TO_ARRAYS = {"numpy", "dlpack"}
# These read only the shape, dtype or device of their first tensor, or of all but their first.
_IGNORE_FIRST = {"new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor"}
_IGNORE_FIRST |= {"new_zeros"}
_IGNORE_REST = {"to", "type_as", "view_as", "expand_as", "reshape_as", "resize_as"}
_OVERWRITE = {
    "data",
    "copy",
    "fill",
    "zero",
    "normal",
    "uniform",
    "bernoulli",
    "exponential",
    "random",
}
_FINITE_TESTS = {"isnan", "isinf", "isfinite", "isposinf", "isneginf", "isreal"}
_COMPARISONS = {"eq", "ne", "gt", "ge", "lt", "le"}


@dataclass(frozen=True)
class Event:
    """A cut, whether or not its value turns out to reach the loss."""

    step: Step
    parameters: int
    hint: str
    deliberate: bool = False
    block: Site | None = None  # The no_grad block that it is in: one block is one cut.


class Tracer(TorchFunctionMode):
    def __init__(self, parameters: dict[str, Tensor], snapshot: Snapshot) -> None:
        super().__init__()
        self.marks = Marks(list(parameters.values()))
        self.values = ValueWatch(parameters)
        self.cuts: list[Event] = []
        self.escapes: list[Event] = []
        self._snapshot = snapshot
        self._time = 0
        self._no_grad: tuple[FrameType | None, Site | None] = (None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, in_place, _ = operation(func)
        if name == "set_grad_enabled":
            self._note_grad_mode(args[0])
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            self._snapshot.keep_generator(generator)
        is_property = getattr(func, "__name__", "") in ("__get__", "__set__")
        if (is_property and name not in _VALUE_PROPERTIES) or name in _NO_VALUES:
            return func(*args, **kwargs)
        if any(map(torch.nn.parameter.is_lazy, tensors_in(args))):
            return func(*args, **kwargs)

        step = self.step(name)
        with torch._C.DisableTorchFunction():  # Other modes are not to see the bookkeeping.
            given = _unwrapped((args, kwargs))
            changed = (
                given[:1] if in_place or kwargs.get("inplace") else _unwrapped(kwargs.get("out"))
            )
            inputs = _value_inputs(name, given, in_place, kwargs)
            marks = [self.mark_of(tensor, step) for tensor in inputs]
            faults = {id(tensor): fault_of(tensor) for tensor in changed}
        result = func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            outputs = changed or _unwrapped(result)
            if not outputs and marks and name in _TO_NUMBERS | _TO_ARRAYS:
                self._escape(step, marks[0])
            if not changed:  # A tensor handed back as it is, as by x.contiguous(), loses nothing.
                same = {id(x) for x in given} & {id(y) for y in outputs}
                outputs = [y for y in outputs if id(y) not in same]
                marks = [m for x, m in zip(inputs, marks, strict=True) if id(x) not in same]
            is_mask = has_infinite_constant((*args, *kwargs.values()))
            if not (name in _FINITE_TESTS or (name in _COMPARISONS and is_mask)):
                written = bool(changed) and name not in ("data", "detach")
                self._follow(step, marks, outputs, kwargs, written=written)
            self.values.see(step, inputs, outputs, faults, is_mask or "empty" in name)
        return result

    def __exit__(self, *error: Any) -> None:
        self._no_grad = (None, None)  # A frame would keep every activation alive.
        super().__exit__(*error)

    def step(self, op: str) -> Step:
        self._time += 1
        return Step(op, Site.of(_sites.user_frame()), self._time)

    def mark_of(self, tensor: Tensor, step: Step) -> Mark:
        if source := self.marks.hidden_source(tensor):
            self.rewrap(step._replace(op="Variable"), source, tensor)
        return self.marks.of(tensor)

    def rewrap(self, step: Step, source: Mark, leaf: Tensor) -> None:
        """Note a new leaf made from a value by a constructor that no mode can see."""
        cut = self._cut(step, source.live) if source.live else 0
        self.marks.set(leaf, Mark(cuts=source.cuts | cut), step, written=False)

    def _follow(
        self, step: Step, marks: list[Mark], outputs: list[Tensor], kwargs: Any, *, written: bool
    ) -> None:
        """Hand the inputs' cuts on to the outputs, and add one where gradient is lost."""
        before = Mark()
        for mark in marks:
            before |= mark
        reached = [self.marks.of(output, step).live for output in outputs]
        kept = 0
        for live in reached:
            kept |= live
        for output, live in zip(outputs, reached, strict=True):
            if not (torch.is_grad_enabled() and is_differentiable(output)):
                lost = before.live
            elif (passing := _passing_marks(step.op, marks, output, kwargs)) is not None:
                lost = marks[-1].live if passing else before.live
                self.marks.sever(output, live := passing[0].live if passing else 0)
            else:
                lost = 0 if kwargs.get("create_graph") else before.live & ~kept
            cuts = before.cuts | (self._cut(step, lost) if lost else 0)
            self.marks.set(output, Mark(live, cuts), step, written=written)

    def _cut(self, step: Step, parameters: int) -> int:
        """Record a cut and return its bit."""
        if _sites.in_custom_function():
            return 0
        frame, block = _sites.calling_frame(), None
        if torch.is_inference_mode_enabled():
            frame, step = _sites.user_frame(), step._replace(op="inference_mode")
        elif not torch.is_grad_enabled() and _sites.is_checkpoint(self._no_grad[0]):
            frame, step = None, step._replace(op="checkpoint", site=self._no_grad[1] or step.site)
        elif not torch.is_grad_enabled():
            opener, block = self._no_grad
            frame = _sites.frame_in_block(opener) or _sites.user_frame()
            site = step.site if _sites.is_library(frame) else Site.of(frame)
            step = step._replace(op="no_grad", site=site)
        deliberate = is_allowed() or _sites.is_library(frame)
        hint = _hints.DELIBERATE if deliberate else _hints.hint_for(step.op)
        self.cuts.append(Event(step, parameters, hint, deliberate, block))
        return 1 << len(self.cuts) - 1

    def _escape(self, step: Step, mark: Mark) -> None:
        if is_allowed() or _sites.is_library(_sites.calling_frame()) or _sites.in_custom_function():
            return
        parameters = mark.live
        for event in (self.cuts[i] for i in bits(mark.cuts)):
            parameters |= 0 if event.deliberate else event.parameters
        if parameters:
            hint = _hints.LEFT_AS_ARRAY if step.op in _TO_ARRAYS else _hints.LEFT_AS_NUMBER
            self.escapes.append(Event(step, parameters, hint))

    def _note_grad_mode(self, enabled: bool) -> None:
        leaving = any(frame.f_code.co_name == "__exit__" for frame in _sites.stack())
        if torch.is_grad_enabled() and not enabled and not leaving:
            opener = _sites.calling_frame()
            is_decorator = _sites.is_library(opener)
            self._no_grad = (opener, Site.of(_sites.user_frame() if is_decorator else opener))


def _unwrapped(value: Any) -> list[Tensor]:
    """Return the tensors in a value; under `torch.func`, the plain ones inside the wrappers."""
    return [torch.func.debug_unwrap(tensor) for tensor in tensors_in(value)]


def _value_inputs(name: str, given: list[Tensor], in_place: bool, kwargs: Any) -> list[Tensor]:
    """Return the tensors whose values, and not just shapes, go into the result."""
    if name in _IGNORE_FIRST or name.endswith("_like") or (in_place and name in _OVERWRITE):
        return given[1:]
    if name in _IGNORE_REST:
        return given[:1]
    targets = _unwrapped(kwargs.get("out"))
    return given[: len(given) - len(targets)] if targets else given


def _passing_marks(op: str, marks: list[Mark], output: Tensor, kwargs: Any) -> list[Mark] | None:
    """For an operation with an always-zero gradient, return the inputs that still get theirs."""
    if is_overridden(op):
        return None
    if op in _ZERO_GRADIENT or (op == "sgn" and not output.is_complex()):
        return []
    if op == "div" and kwargs.get("rounding_mode"):
        return []
    return marks[:1] if op == "grid_sample" and kwargs.get("mode") == "nearest" else None
