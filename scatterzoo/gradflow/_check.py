"""Compare a gradient with finite differences."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scatterzoo.gradflow._calls import tensors_in
from scatterzoo.gradflow._graph import gradients
from scatterzoo.gradflow._state import same_random_numbers


@dataclass(frozen=True)
class Mismatch:
    """An input element whose gradient is wrong, with an output element that shows it."""

    input: int
    name: str
    element: tuple[int, ...]
    output: int
    output_element: tuple[int, ...]
    backward: float
    numerical: float

    def __str__(self) -> str:
        output = f"output{self.output or ''}{list(self.output_element) or ''}"
        return (
            f"d {output} / d {self.name}{list(self.element) or ''} (input {self.input}): "
            f"backward gives {self.backward:.6g}, finite differences give {self.numerical:.6g}"
        )


@dataclass(frozen=True, repr=False)
class GradientCheck:
    """The result of `check_gradient`. True if no element disagrees."""

    mismatches: list[Mismatch]
    checked: int

    @property
    def ok(self) -> bool:
        return not self.mismatches

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            return f"The gradient agrees with finite differences at all {self.checked} elements."
        lines = [f"The gradient is wrong at {len(self.mismatches)} of {self.checked} elements."]
        for position in sorted({mismatch.input for mismatch in self.mismatches}):
            found = [mismatch for mismatch in self.mismatches if mismatch.input == position]
            lines += [f"  {mismatch}" for mismatch in found[:5]]
            if len(found) > 5:
                lines.append(f"  and {len(found) - 5} more in {found[0].name}")
        return "\n".join(lines)


def check_gradient(
    fn: Callable[..., Any],
    *inputs: Any,
    eps: float = 1e-6,
    atol: float = 1e-6,
    rtol: float = 1e-4,
    max_elements: int = 200,
) -> GradientCheck:
    """Compare the gradient of ``fn(*inputs)`` with finite differences, element by element.

    ``fn`` runs on float64 copies of the floating-point inputs, with the same random numbers every
    time. At a kink, such as ReLU's, any gradient between the two one-sided slopes is right.

    Args:
        fn: Returns a tensor or several.
        inputs: Its arguments. Those that require gradient are checked; if none does, every
            floating-point tensor is.
        eps: The step of the differences.
        atol: The absolute tolerance.
        rtol: The relative tolerance.
        max_elements: Of a larger input, a fixed random sample of this many elements is checked.
    """
    floats = [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.is_floating_point()]
    if not floats:
        raise ValueError("check_gradient(fn, *inputs) needs a floating-point tensor among inputs.")
    positions = [i for i in floats if inputs[i].requires_grad] or floats
    values = [x.detach().double() if i in floats else x for i, x in enumerate(inputs)]
    leaves = {i: values[i].requires_grad_() for i in positions}

    def run(replaced: dict[int, Tensor]) -> list[Tensor]:
        arguments = [replaced.get(i, x) for i, x in enumerate(values)]
        with same_random_numbers(), torch.enable_grad():
            result = fn(*(x.clone() if isinstance(x, Tensor) else x for x in arguments))
        return tensors_in(result)

    outputs = run({})
    kept = _float64_outputs(outputs)

    def flat(tensors: list[Tensor]) -> Tensor:
        return torch.cat([tensors[k].flatten() for k in kept])

    with torch.enable_grad():
        output = flat(outputs)
    # One backward pass with random weights stands for one pass for each element of the output.
    generator = torch.Generator().manual_seed(0)
    weights = (0.5 + torch.rand(len(output), generator=generator)).to(output)
    mismatches, checked = [], 0
    for position, leaf in leaves.items():
        whole = _gradient(output, leaf, weights)
        for index in sorted(
            torch.randperm(leaf.numel(), generator=generator)[:max_elements].tolist()
        ):
            element = _unravel(index, leaf)
            slopes = []
            for step in (eps, -eps):
                moved = leaf.detach().clone()
                moved[element] += step
                after, before = flat(run({position: moved.requires_grad_()})).detach(), output.data
                slopes.append(torch.where(after == before, 0, (after - before) / step))
            low, high = torch.minimum(*slopes), torch.maximum(*slopes)
            checked += 1
            slack = atol + rtol * (weights @ low.abs())
            if weights @ low - slack <= whole[element] <= weights @ high + slack:
                continue
            numerical = (low + high) / 2
            at, backward = _worst_output(output, leaf, element, weights, numerical)
            k, within = _locate(at, outputs, kept)
            name = _parameter_name(fn, position)
            mismatches.append(
                Mismatch(position, name, element, k, within, backward, float(numerical[at]))
            )
    return GradientCheck(mismatches, checked)


def _float64_outputs(outputs: list[Tensor]) -> list[int]:
    kept = [k for k, output in enumerate(outputs) if output.is_floating_point()]
    if not kept or any(outputs[k].dtype != torch.float64 for k in kept):
        raise TypeError(
            "fn must return float64 tensors for float64 inputs, since finite differences need the "
            f"precision, but returned {[output.dtype for output in outputs] or 'no tensor'}."
        )
    return kept


def _gradient(output: Tensor, leaf: Tensor, weights: Tensor) -> Tensor:
    (gradient,) = gradients(output, leaf, grad_output=weights)
    return torch.zeros_like(leaf) if gradient is None else gradient.to_dense()


def _worst_output(
    output: Tensor, leaf: Tensor, element: tuple[int, ...], weights: Tensor, numerical: Tensor
) -> tuple[int, float]:
    """Find by halving an output element with a wrong derivative, and what backward gives for it."""

    def backward(start: int, stop: int) -> Tensor:
        part = torch.zeros_like(weights)
        part[start:stop] = weights[start:stop]
        return _gradient(output, leaf, part)[element]

    def error(start: int, stop: int) -> float:
        expected = weights[start:stop] @ numerical[start:stop]
        return float((backward(start, stop) - expected).abs().nan_to_num(torch.inf))

    start, stop = 0, len(output)
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (
            (start, middle) if error(start, middle) >= error(middle, stop) else (middle, stop)
        )
    return start, float(backward(start, stop) / weights[start])


def _locate(index: int, outputs: list[Tensor], kept: list[int]) -> tuple[int, tuple[int, ...]]:
    for k in kept:
        if index < outputs[k].numel():
            break
        index -= outputs[k].numel()
    return k, _unravel(index, outputs[k])


def _unravel(index: int, tensor: Tensor) -> tuple[int, ...]:
    element = []
    for size in reversed(tensor.shape):
        index, within = divmod(index, size)
        element.append(within)
    return tuple(reversed(element))


def _parameter_name(fn: Callable[..., Any], position: int) -> str:
    try:
        parameter = list(inspect.signature(fn).parameters.values())[position]
    except (ValueError, IndexError):
        return "input"
    return parameter.name if parameter.kind < parameter.VAR_POSITIONAL else "input"
