"""Mark cuts as deliberate."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class _State(threading.local):
    depth = 0


_state = _State()


@contextmanager
def allow() -> Iterator[None]:
    """Tell `explain` that the cuts made in this block, or decorated function, are deliberate."""
    if torch.compiler.is_compiling():  # `explain` runs compiled code eagerly.
        yield
        return
    _state.depth += 1
    try:
        yield
    finally:
        _state.depth -= 1


def is_allowed() -> bool:
    return _state.depth > 0
