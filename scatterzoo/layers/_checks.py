"""Argument checks and dtype rules that every layer family shares."""

from collections.abc import Collection

import torch
from torch import Tensor


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a tensor, got {type(value).__name__}. Use torch.as_tensor({name})."
        )


def check_float(name: str, value: Tensor) -> None:
    check_tensor(name, value)
    if not value.is_floating_point():
        raise TypeError(f"{name} must be floating point, got {value.dtype}. Use {name}.float().")


def check_index(name: str, value: Tensor) -> None:
    check_tensor(name, value)
    if value.dtype not in (torch.int32, torch.int64):
        fix = f"Use {name}.long()"
        if value.is_floating_point():
            fix += ", or interpolate_index, sample or splat if the positions need a gradient"
        raise TypeError(f"{name} must be int32 or int64, got {value.dtype}. {fix}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype to compute in: float32 for half precision, otherwise ``dtype`` itself."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def check_mask(name: str, value: Tensor, meaning: str) -> None:
    check_tensor(name, value)
    if value.dtype != torch.bool:
        raise TypeError(f"{name} must be bool, {meaning}, got {value.dtype}. Use {name}.bool().")


def offender(values: Tensor, wrong: Tensor, rule: str) -> int | None:
    """The smallest of the integers ``values`` at which ``wrong`` holds, for an error message.

    Works under ``vmap``. Compiled code cannot branch on values, so it asserts ``rule`` instead.
    """
    if torch.compiler.is_compiling():
        torch._assert_async(~wrong.any(), rule)
    elif not wrong.is_meta and torch.func.debug_unwrap(wrong).any():
        filler = torch.iinfo(torch.int64).max
        return int(torch.func.debug_unwrap(values.long().where(wrong, filler)).min())
    return None
