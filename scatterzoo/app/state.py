"""Everything that a run has learned so far, and its form on disk."""

import io
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytorch_lightning
import torch
from torch import Tensor

from scatterzoo.core import weights
from scatterzoo.core.errors import UserError
from scatterzoo.core.files import atomic_write


@dataclass
class State:
    """What a checkpoint holds beside the current weights.

    There is no random state and no position in the data: both follow from ``step``.
    """

    step: int = 0
    finished_early: bool = False
    optimizer: dict[int, Any] | None = None
    scaler: dict[str, Any] = field(default_factory=dict)
    average: dict[str, Tensor] = field(default_factory=dict)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    best_metrics: dict[str, float] = field(default_factory=dict)
    best_step: int = 0
    stale: int = 0
    """Validations since the best one."""
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    snapshots: list[tuple[int, Any]] = field(default_factory=list)
    seconds: float = 0.0
    cpu_seconds: float = 0.0


def save(path: Path, state: State, tensors: dict[str, Tensor], description: dict[str, Any]) -> None:
    checkpoint = {
        "pytorch-lightning_version": pytorch_lightning.__version__,
        "global_step": state.step,
        "state_dict": tensors,
        weights.KEY: json.dumps(description),
        "run": vars(state),
    }
    # Through memory, so that a full disk is an OSError and not a failure deep in the zip writer.
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    with atomic_write(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def load(path: Path) -> tuple[weights.Saved, State]:
    checkpoint = weights.read_checkpoint(path)
    saved = weights.from_checkpoint(checkpoint, path)
    try:
        return saved, State(**checkpoint["run"])
    except (KeyError, TypeError):
        raise UserError(f"{path} has no state of a run. Use it with init_from instead.") from None
