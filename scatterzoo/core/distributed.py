"""Agreement between the processes of one run. Each function also works in a lone process."""

from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def ranks() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def all_gather(value: T) -> list[T]:
    """Every rank's ``value``, in order."""
    values = [value] * ranks()[1]
    if len(values) > 1:
        with torch.inference_mode(False):  # Gloo writes into its tensors from another thread.
            dist.all_gather_object(values, value)
    return values


def all_reduce_max(values: list[int], device: torch.device) -> list[int]:
    """The largest of each value over the ranks, so that all take the same decision."""
    if ranks()[1] == 1:
        return values
    tensor = torch.tensor(values, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()
