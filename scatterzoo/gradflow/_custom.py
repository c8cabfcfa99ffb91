"""Hand-written gradients: for a function of your own, or for one of PyTorch's inside a block."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from scatterzoo.gradflow._calls import is_differentiable, operation


def custom_gradient(fn: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Decorate a function that returns ``(value, backward)`` to give it that backward pass.

    ``backward`` takes one gradient for each tensor in ``value`` and returns one for each tensor
    argument, or None for one that gets none. Pass as arguments all tensors that need a gradient.

    >>> @custom_gradient
    ... def reverse_gradient(x):
    ...     return x, lambda grad: -grad
    """
    label = f"The backward of {getattr(fn, '__name__', fn)}"

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        backwards: list[Callable[..., Any]] = []
        if len(_tensors(kwargs)) > 1:  # Gradients follow the signature, not the caller's order.
            order = {name: i for i, name in enumerate(inspect.signature(fn).parameters)}
            kwargs = dict(sorted(kwargs.items(), key=lambda item: order.get(item[0], len(order))))
        arguments = _Template((args, kwargs))

        def forward(inputs: Sequence[Tensor]) -> Any:
            args, kwargs = arguments.fill(inputs)
            result = fn(*args, **kwargs)
            if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
                raise TypeError(
                    "A function under @custom_gradient must return (value, backward), where "
                    f"backward is a function, but returned a {type(result).__name__}."
                )
            backwards.append(result[1])
            return result[0]

        def backward(grads: Any, outputs: Any, inputs: Sequence[Tensor]) -> Any:
            if not torch.is_grad_enabled():
                return backwards[0](*_tensors(grads))
            # For a second derivative, the values that `backward` closes over need a graph.
            again, chosen = _tensors(forward(inputs)), backwards.pop()
            pairs = zip(again, _tensors(outputs), strict=True)
            if not all(torch.allclose(a, b, equal_nan=True) for a, b in pairs):
                raise RuntimeError(
                    f"{label} has no second derivative, since the function gave another value "
                    "when run again. Pass its random numbers in as an argument."
                )
            return chosen(*_tensors(grads))

        return _Call(label, forward, backward).run(_tensors((args, kwargs)))

    return wrapper


@contextmanager
def override_gradient(op: Callable[..., Any] | str, rule: Callable[..., Any]) -> Iterator[None]:
    """Give every call of ``op`` made in this block, on this thread, the gradient ``rule``.

    The rule stays with those calls, so the backward pass may come after the block.

    Args:
        op: An operation such as ``torch.round``, or its name. The function, the method, the
            operator and the in-place form all count as calls of it.
        rule: ``rule(grad, output, *inputs)`` returns one gradient for each tensor argument.
            ``inputs`` are the tensor arguments; a rule that names more parameters than that gets
            the other arguments too. With several outputs, ``grad`` and ``output`` are tuples.
    """
    name = operation(op).name
    homes = (torch, Tensor, torch.nn.functional, torch.special, torch._C._nn, torch.ops.aten)
    is_foreign = inspect.isfunction(op) and not op.__module__.startswith("torch")
    if is_foreign or not (name and any(hasattr(h, name) for h in (*homes, operator))):
        raise TypeError(
            f"op must be a PyTorch operation such as torch.round, or its name, not {op!r}. "
            "For a function of your own, use @custom_gradient."
        )
    if not callable(rule):
        raise TypeError(f"rule must be a function of (grad, output, *inputs), not {rule!r}.")
    with _Override(name, rule):
        yield


def is_overridden(name: str) -> bool:
    modes = torch.overrides._get_current_function_mode_stack()
    return any(isinstance(mode, _Override) and mode.name == name for mode in modes)


class _Override(TorchFunctionMode):
    def __init__(self, name: str, rule: Callable[..., Any]) -> None:
        super().__init__()
        self.name, self.rule = name, rule

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = operation(func)
        # An inner override calls `func` with gradients off, so outer ones stand back.
        if op.name != self.name or not torch.is_grad_enabled() or kwargs.get("out") is not None:
            return func(*args, **kwargs)
        kwargs = dict(sorted(kwargs.items(), key=lambda item: item[0] != "input"))
        if func is Tensor.where and len(args) > 1:  # The method puts its condition second.
            func, args = torch.where, (args[1], args[0], *args[2:])
        tensors = _tensors((args, kwargs))
        if not any(tensor.requires_grad for tensor in tensors):
            return func(*args, **kwargs)
        arguments = _Template((args, kwargs))
        in_place = op.in_place or kwargs.get("inplace", False)

        def forward(inputs: Sequence[Tensor]) -> Any:
            first = inputs[0].clone() if in_place else inputs[0]
            args, kwargs = arguments.fill([first, *inputs[1:]])
            result = func(*args, **kwargs)
            return first if in_place else result

        def backward(grad: Any, output: Any, inputs: Sequence[Tensor]) -> Any:
            args, kwargs = arguments.fill(inputs)
            everything = [*(args[::-1] if op.reflected else args), *kwargs.values()]
            named = _required_parameters(self.rule) - 2
            return self.rule(grad, output, *(everything[:named] if named > len(inputs) else inputs))

        call = _Call(f"The rule for {self.name}", forward, backward, broadcasts=True)
        if not in_place:
            return call.run(tensors)
        before = [tensor.clone() if tensor is tensors[0] else tensor for tensor in tensors]
        return tensors[0].copy_(call.run(before))


def _required_parameters(fn: Callable[..., Any]) -> int:
    parameters = inspect.signature(fn).parameters.values()
    return sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class _Template:
    """Nested values with the tensors taken out, so that the graph alone decides their lifetime."""

    class _Gap:
        pass

    def __init__(self, value: Any) -> None:
        self._value = tree_map_only(Tensor, lambda _: self._Gap(), value)

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        return tree_map_only(self._Gap, lambda _: next(remaining), self._value)


class _Call:
    """One call with a hand-written gradient."""

    result: _Template

    def __init__(
        self,
        label: str,
        forward: Callable[[Sequence[Tensor]], Any],
        backward: Callable[[Any, Any, Sequence[Tensor]], Any],
        *,
        broadcasts: bool = False,
    ) -> None:
        self.label, self.forward, self.backward = label, forward, backward
        self.broadcasts = broadcasts  # A broadcast argument's gradient may have the output's shape.

    def run(self, inputs: Sequence[Tensor]) -> Any:
        outputs = CustomGradient.apply(self, *inputs)
        if not any(map(is_differentiable, outputs)):
            raise TypeError(
                f"{self.label} could never run: only floating-point tensors carry gradient, and "
                "the result holds none. Use @custom_gradient on a function that returns floats."
            )
        # Copies, so that a later in-place step cannot change what the backward pass reads.
        return self.result.fill([output.clone() for output in outputs])

    def checked(
        self, grads: Any, inputs: Sequence[Tensor], output: Tensor, needed: Sequence[bool]
    ) -> list[Tensor | None]:
        grads = list(grads) if isinstance(grads, tuple | list) else [grads]
        if len(grads) != len(inputs):
            raise ValueError(
                f"{self.label} must return one gradient for each tensor argument, so "
                f"{len(inputs)}, but returned {len(grads)}. Return None for one that gets none."
            )
        for i, (grad, x) in enumerate(zip(grads, inputs, strict=True)):
            if grad is None or not needed[i]:
                grads[i] = None
            elif not isinstance(grad, Tensor):
                raise TypeError(
                    f"{self.label} must return tensors or None, but returned a "
                    f"{type(grad).__name__} for tensor argument {i}."
                )
            elif grad.shape != x.shape and not (
                self.broadcasts and len(inputs) > 1 and _was_broadcast(x, grad, output)
            ):
                raise ValueError(
                    f"{self.label} returned a gradient of shape {list(grad.shape)} for tensor "
                    f"argument {i}, which has shape {list(x.shape)}. They must be the same."
                )
        return grads


def _was_broadcast(x: Tensor, grad: Tensor, output: Tensor) -> bool:
    sizes = zip(reversed(x.shape), reversed(grad.shape), strict=False)
    return grad.shape == output.shape and x.ndim <= grad.ndim and all(a in (1, b) for a, b in sizes)


class CustomGradient(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        result = call.forward(inputs)
        call.result = _Template(result)
        return tuple(tensor.detach() for tensor in _tensors(result))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*output, *inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call, saved = ctx.call, ctx.saved_tensors
        outputs, inputs = saved[: len(grads)], saved[len(grads) :]
        found = call.backward(call.result.fill(grads), call.result.fill(outputs), inputs)
        return None, *call.checked(found, inputs, outputs[0], ctx.needs_input_grad[1:])
