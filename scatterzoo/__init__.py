"""Scatter, sampling, selection and copying with true gradients, and four models built on them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from scatterzoo._version import __version__ as __version__
from scatterzoo.core.extras import full_install as _full_install

if TYPE_CHECKING:
    from collections.abc import Sequence
    from os import PathLike

    from pytorch_lightning import Callback
    from torch import nn

    from scatterzoo.app.training import Run
    from scatterzoo.core.data import Data, Split
    from scatterzoo.core.task import Task

__all__ = ["build", "load", "load_network", "train"]

# Each function imports what it needs, which keeps torch out of `scatterzoo --help`.


def load(weights: str | PathLike[str], *, task: type[Any] | None = None, **settings: Any) -> Task:
    """Open a trained model, on the CPU and ready to ``predict``. No code in the file is run.

    Args:
        weights: A run folder, a ``.safetensors`` file, a checkpoint, or the name of a shipped
            model (see ``scatterzoo list``).
        task: The class to build, for a model whose package is not installed or that was named by
            a ``_target_``.
        settings: Replace saved ones. An argument that was made by a ``_target_`` must be given.
    """
    with _full_install():
        from scatterzoo.core.weights import read

    return read(weights).build(task, **settings)


def load_network(weights: str | PathLike[str]) -> nn.Module:
    """The trained network alone, in evaluation mode. Imports neither Lightning nor Hydra."""
    with _full_install():
        from scatterzoo.core.weights import read

    return read(weights).build_network()


def build(
    *overrides: str, train: Any = None, val: Any = None, test: Any = None
) -> tuple[Task, Data]:
    """A ``LightningModule`` and a ``LightningDataModule``, for a Trainer or a loop of your own.

    Args:
        overrides: The words of ``scatterzoo train``, such as ``"experiment=copynet_text"``.
        train, val, test: Examples in memory, in place of files: a list, a torch ``Dataset``, a
            ``datasets.Dataset`` or a DataFrame. Each model's page says what an example is.
    """
    with _full_install():
        from scatterzoo.app import launch

    return launch.build(overrides, _given(train, val, test))


def train(
    *overrides: str,
    train: Any = None,
    val: Any = None,
    test: Any = None,
    callbacks: Callback | Sequence[Callback] = (),
    logger: Any = None,
) -> Run:
    """``scatterzoo train``, from Python. Returns the run's ``model``, ``metrics`` and ``folder``.

    Args:
        overrides, train, val, test: As for ``build``.
        callbacks: Lightning callbacks, besides the config's.
        logger: Lightning loggers in place of the config's, or False for none.
    """
    with _full_install():
        from scatterzoo.app import launch

    return launch.train(overrides, _given(train, val, test), callbacks=callbacks, logger=logger)


def _given(train: Any, val: Any, test: Any) -> dict[Split, Any]:
    splits: dict[Split, Any] = {"train": train, "val": val, "test": test}
    return {split: examples for split, examples in splits.items() if examples is not None}
