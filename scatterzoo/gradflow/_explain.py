"""Run a loss once, and report where its gradient is cut."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from scatterzoo.gradflow._graph import gradients
from scatterzoo.gradflow._marks import bits
from scatterzoo.gradflow._non_finite import fault_of, gradient_cause
from scatterzoo.gradflow._report import Cut, Report
from scatterzoo.gradflow._state import Snapshot
from scatterzoo.gradflow._tracer import Event, Tracer

Wrt = Tensor | nn.Module | Mapping[str, Tensor] | Iterable[Tensor]

_one_at_a_time = threading.RLock()  # Random state and the patches below belong to the process.


def explain(fn: Callable[[], Tensor], wrt: Wrt) -> Report:
    """Run ``fn`` once and report where gradient from its result to ``wrt`` is cut or goes bad.

    Modules, their buffers, ``.grad`` and the random state are left as they were.

    Args:
        fn: Takes no arguments, runs the forward pass and returns the loss.
        wrt: What should get gradient: a module, a tensor, or a dict or list of tensors.
            Frozen tensors are left out.
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be a function that computes the loss, not a {type(fn).__name__}: "
            "explain(lambda: criterion(model(x), y), model)."
        )
    parameters = _trainable(wrt)
    with _one_at_a_time, torch.inference_mode(False), torch.enable_grad(), Snapshot() as snapshot:
        if isinstance(wrt, nn.Module):
            snapshot.keep_module(wrt)
        snapshot.keep_tensors(parameters.values())
        tracer = Tracer(parameters, snapshot)
        with _in_plain_view(tracer), tracer:
            loss = fn()
        if not isinstance(loss, Tensor):
            raise TypeError(
                f"fn must return the loss as a tensor, but returned a {type(loss).__name__}."
            )
        return _report(loss, parameters, tracer)


def _trainable(wrt: Wrt) -> dict[str, Tensor]:
    named: dict[str, Any]
    if isinstance(wrt, nn.Module):
        named = dict(wrt.named_parameters())
    elif isinstance(wrt, Tensor):
        if not wrt.requires_grad:
            raise ValueError("wrt does not require gradient. Call .requires_grad_() on it first.")
        named = {"wrt": wrt}
    elif isinstance(wrt, Mapping):
        named = {str(name): value for name, value in wrt.items()}
    else:
        items = wrt if isinstance(wrt, Iterable) else [wrt]
        named = {f"wrt[{i}]": value for i, value in enumerate(items)}
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise TypeError(
                "wrt must be a module, a tensor, or a dict or list of tensors, "
                f"but {name} is a {type(value).__name__}."
            )
        if nn.parameter.is_lazy(value):
            raise ValueError(f"{name} belongs to a lazy module. Run the model once before explain.")
    return {name: value for name, value in named.items() if value.requires_grad}


@contextmanager
def _in_plain_view(tracer: Tracer) -> Iterator[None]:
    """Open up, for this thread, the three things that hide operations from a mode."""
    thread = threading.get_ident()
    new_parameter, checkpoint = vars(nn.Parameter)["__new__"], CheckpointFunction.apply

    def traced_parameter(cls: type, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        leaf = new_parameter(cls, data, requires_grad)
        if data is not None and threading.get_ident() == thread:
            with torch._C.DisableTorchFunction():
                tracer.rewrap(tracer.step("Parameter"), tracer.marks.of(data), leaf)
        return leaf

    def plain_checkpoint(function: Callable[..., Any], preserve_rng: bool, *args: Any) -> Any:
        if threading.get_ident() != thread:
            return checkpoint(function, preserve_rng, *args)
        # A reentrant checkpoint passes no gradient unless one of its arguments requires some.
        passes = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)
        with torch.set_grad_enabled(passes):
            return function(*args)

    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and it is slow to load.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(warnings.catch_warnings())  # The snapshot's hook is harmless.
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are")
        _patch(stack, nn.Parameter, "__new__", traced_parameter)
        _patch(stack, CheckpointFunction, "apply", plain_checkpoint)
        yield


def _patch(stack: ExitStack, cls: type, name: str, function: Callable[..., Any]) -> None:
    if name in vars(cls):
        stack.callback(setattr, cls, name, vars(cls)[name])
    else:
        stack.callback(delattr, cls, name)
    setattr(cls, name, staticmethod(function))


def _report(loss: Tensor, parameters: dict[str, Tensor], tracer: Tracer) -> Report:
    names, end = list(parameters), tracer.step("return")
    events = [tracer.cuts[i] for i in bits(tracer.mark_of(loss, end).cuts)]
    finished = tracer.marks.last_change(loss) or end  # What left later cannot have fed the loss.
    escapes = [event for event in tracer.escapes if event.step.time < finished.time]

    error, grads = None, {}
    try:
        grads = dict(zip(names, gradients(loss, parameters.values()), strict=True))
    except RuntimeError as failure:
        error = str(failure)
    missing = [name for name, grad in grads.items() if grad is None]
    not_finite = [name for name, grad in grads.items() if fault_of(grad)]
    cause = tracer.values.cause(loss, end)
    if not_finite and cause is None:
        cause = gradient_cause(loss, [parameters[name] for name in not_finite], tracer.marks.steps)

    deliberate = _merged([event for event in events if event.deliberate], names)
    return Report(
        cuts=_merged([event for event in events if not event.deliberate], names),
        possible_cuts=_merged(escapes, names),
        deliberate_cuts=[cut for cut in deliberate if set(cut.parameters) & set(missing)],
        missing=missing,
        zero=[name for name, grad in grads.items() if grad is not None and _is_zero(grad)],
        not_finite=not_finite,
        non_finite=cause,
        error=error,
        checked=names,
    )


def _is_zero(grad: Tensor) -> bool:
    return not (grad._values() if grad.is_sparse else grad.to_dense()).any()


def _merged(events: list[Event], names: list[str]) -> list[Cut]:
    """Make one cut of the events from one line, as in a loop, or from one no_grad block."""
    merged: dict[object, tuple[Event, int]] = {}
    for event in events:
        key = (event.step.op, event.block or event.step.site)
        first, parameters = merged.get(key, (event, 0))
        merged[key] = first, parameters | event.parameters
    return [
        Cut(e.step.op, *e.step.site, e.step.site.text, tuple(names[i] for i in bits(mask)), e.hint)
        for e, mask in merged.values()
    ]
