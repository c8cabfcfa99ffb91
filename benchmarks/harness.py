"""What a benchmark is made of, and how one is timed."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Size = Literal["small", "usual", "large"]
Step = Callable[[], Sequence[Tensor]]
"""One forward and backward pass. Returns the value, then the gradients."""


@dataclass
class Case:
    """One job, done by us and by each peer.

    A family's module has ``cases(size, device) -> Iterator[Case]``. It leaves out a peer that is
    not installed.
    """

    name: str
    shape: str
    ours: Step
    peers: dict[str, Step]
    tolerance: float = 1e-3
    unlike: frozenset[str] = frozenset()
    """Peers that compute something else on purpose, so that agreement is not checked."""


def seconds(step: Step, repeats: int = 5) -> float:
    """The median time of ``step``, after one call to warm up."""
    step()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
