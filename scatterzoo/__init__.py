"""Scatter, sampling, selection and copying with true gradients, and four models built on them."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from os import PathLike

    from torch import nn

    from scatterzoo.core.task import Task

__version__ = "0.1.0"
__all__ = ["load", "load_network"]


def load(weights: str | PathLike[str], *, task: type[Task] | None = None) -> Task:
    """Open a trained model, on the CPU and ready to ``predict``. No code in the file is run.

    Args:
        weights: A run folder, a ``.safetensors`` file, a checkpoint, or the name of a shipped
            model (see ``scatterzoo list``).
        task: The class to build, for a model whose package is not installed.
    """
    from scatterzoo.core.weights import read  # Keeps torch out of `scatterzoo --help`.

    return read(weights).build(task)


def load_network(weights: str | PathLike[str]) -> nn.Module:
    """The trained network alone, in evaluation mode. Imports neither Lightning nor Hydra."""
    from scatterzoo.core.weights import read

    return read(weights).build_network()
