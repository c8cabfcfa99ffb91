"""Devices, precision and agreement between processes."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from scatterzoo.app import schema
from scatterzoo.core.errors import UserError

T = TypeVar("T")
_PRECISION_NAMES = {32: "32-true", 16: "16-mixed", "bf16": "bf16-mixed"}


def placement(trainer: schema.Trainer) -> dict[str, Any]:
    """The arguments that tell Lightning where to run."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    several = trainer.strategy != "auto"
    accelerator: str = trainer.accelerator
    if accelerator in ("auto", "gpu"):
        usable = [name for name, found in available.items() if found]
        fallback = "cpu" if accelerator == "auto" else "cuda"
        accelerator = next((n for n in usable if not (n == "mps" and several)), fallback)
    if not available.get(accelerator, True):
        raise UserError(f"PyTorch finds no {accelerator} device on this machine. Use trainer=cpu.")
    devices = trainer.devices
    if accelerator == "cpu" and (isinstance(devices, list) or (devices != "auto" and devices < 1)):
        raise UserError(f"On the CPU, trainer.devices is a number of processes, not {devices}.")
    if accelerator == "cuda" and isinstance(devices, int) and devices > torch.cuda.device_count():
        raise UserError(
            f"trainer.devices is {devices}, but PyTorch finds {torch.cuda.device_count()}. "
            "Lower it, or add trainer.accelerator=cpu."
        )
    return {
        "accelerator": accelerator,
        "devices": devices,
        "num_nodes": trainer.num_nodes,
        "strategy": trainer.strategy,
    }


def precision(trainer: schema.Trainer) -> Any:
    """The precision's name in Lightning. ``auto`` is bfloat16 only where it is not emulated."""
    if trainer.precision != "auto":
        return _PRECISION_NAMES.get(trainer.precision, trainer.precision)
    accelerator = placement(trainer)["accelerator"]
    if accelerator == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = accelerator == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if native else "32-true"


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def describe(device: torch.device) -> str:
    """Such as ``AMD EPYC, 2 threads``."""
    processes = f"{ranks()[1]} x " if ranks()[1] > 1 else ""
    if device.type == "cuda":
        return processes + torch.cuda.get_device_name(device)
    name, info = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            name = line.partition(":")[2].strip()
    count = torch.get_num_threads()
    using = "MPS" if device.type == "mps" else f"{count} thread{'s' * (count > 1)}"
    return f"{processes}{name}, {using}"


def ranks() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def gather(value: T) -> list[T]:
    """Every rank's ``value``, in order."""
    values = [value] * ranks()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def highest(values: list[int], device: torch.device) -> list[int]:
    """The largest of each value over the ranks, so that all take the same decision."""
    if ranks()[1] == 1:
        return values
    tensor = torch.tensor(values, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def share_buffers(module: torch.nn.Module) -> None:
    """Give every rank the first one's buffers, such as its batch statistics."""
    if ranks()[1] > 1:
        for buffer in module.buffers():
            dist.broadcast(buffer, 0)
