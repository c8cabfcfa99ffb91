"""The one interface through which the application knows a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from scatterzoo.core import upgrade
from scatterzoo.core.kinds import Named

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from scatterzoo.core.data import Data

Result = dict[str, Any]
"""One example's outcome, as JSON values. Keys that start with ``_`` are not written to files."""
History = Sequence[tuple[int, Any]]
"""The step and the ``snapshot`` of earlier validations."""


class Task(Named, LightningModule, ABC):
    """A network with its loss, metrics, predictions and figures.

    The constructor takes keyword arguments alone: the ``model`` config and the data's ``facts``.
    They are saved with the weights, so the constructor must read no file and download nothing.
    """

    section = "model"
    _group = "scatterzoo.models"
    _aliases: ClassVar = {
        "assess": "evaluation_step",
        "inherit": "load_pretrained",
        "rate_scale": "lr_multiplier",
    }

    architecture: ClassVar[tuple[str, ...]] = ()
    """The settings that shape the weights. Fine-tuning takes them from the trained model."""
    not_pretrained: ClassVar[tuple[str, ...]] = ()
    """The starts of the names of tensors that ``load_pretrained`` leaves as they are."""

    def __init__(self) -> None:
        super().__init__()
        self.baseline_models: dict[str, torch.nn.Module] = {}
        self.register_load_state_dict_pre_hook(_upgrade_tensors)
        self._steps: range | None = None  # The steps that the current run has left to take.
        self._optimization: Callable[[Task], Any] | None = None

    @abstractmethod
    def loss(self, batch: Any) -> dict[str, Tensor]:
        """A training batch's ``"loss"``, and any other scalars to log.

        ``self.global_step`` and ``self.progress`` drive schedules. Torch's global random state is
        seeded before each step, so dropout and noise need no generator.
        """

    @abstractmethod
    def evaluation_step(self, batch: Any, *, final: bool) -> list[Result]:
        """One result for each example. ``final`` is False for the quick checks during training."""

    @abstractmethod
    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        """The metrics of a split, which the application prefixes with ``val/`` or ``test/``.

        Test keys that start with ``baseline/`` get no prefix. This is called on a few hundred
        resamples for the intervals, so leave the slow work to ``assess``.
        """

    @abstractmethod
    def predict(self, inputs: Any) -> Any:
        """Predictions for values in memory."""

    @abstractmethod
    def predict_file(self, input: str, output: str | None) -> None:
        """Predict for a path, or ``-`` for standard input. No ``output`` means standard output.

        Further keyword-only parameters become options of ``scatterzoo predict``.
        """

    def prepare(self, data: Data) -> None:
        """Set buffers from the training data, once, before a new run's first step."""

    def snapshot(self, batch: Any) -> Any:
        """Small tensors or plain values, kept at each validation for ``figures``."""
        return None

    def figures(self, batch: Any, history: History) -> dict[str, Figure]:
        """The report's figures by title, drawn from the same validation batch as the snapshots."""
        return {}

    def lr_multiplier(self, name: str) -> float:
        """The factor on the learning rate of the parameter called ``name``."""
        return 1.0

    def load_pretrained(self, source: Task) -> list[str]:
        """Take over the weights of ``source`` that fit. Returns a line for each that did not."""
        theirs, notes = source.state_dict(), []
        for name, tensor in self.state_dict().items():
            if name.startswith(self.not_pretrained):
                continue
            if name not in theirs:
                notes.append(f"{name} is new and starts afresh")
            elif theirs[name].shape != tensor.shape:
                shapes = f"{list(theirs[name].shape)} to {list(tensor.shape)}"
                notes.append(f"{name} is resized from {shapes} and starts afresh")
            else:
                tensor.copy_(theirs[name])
        return notes

    @property
    def global_step(self) -> int:
        """The optimizer steps taken, those before a resume included."""
        return super().global_step + (0 if self._steps is None else self._steps.start)

    @property
    def progress(self) -> float:
        """The share of the run's steps that are done; 1 outside a run."""
        return 1.0 if self._steps is None else self.global_step / max(self._steps.stop, 1)

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        return self.loss(batch)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int = 0
    ) -> Any:
        if device.type == "cpu":  # Walking through a batch's lists of text is not free.
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def configure_optimizers(self) -> Any:
        """What the run's config asks for, or plain AdamW under a Trainer of your own."""
        if self._optimization is None:
            return torch.optim.AdamW(self.parameters())
        return self._optimization(self)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A block with no dropout, gradient or autocast, after which each module's mode returns."""
        modes = [(module, module.training) for module in self.modules()]
        self.eval()
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        finally:
            for module, mode in modes:
                module.training = mode


def _upgrade_tensors(task: Task, tensors: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Give saved tensors today's names, and hand the baselines theirs."""
    own = {n.removeprefix(prefix): tensors.pop(n) for n in list(tensors) if n.startswith(prefix)}
    for cls in type(task).__mro__:
        own = upgrade.tensors(vars(cls).get("kind", ""), own)
    for name, baseline in task.baseline_models.items():
        start = f"baselines.{name}."
        if fitted := {n.removeprefix(start): own.pop(n) for n in list(own) if n.startswith(start)}:
            baseline.load_state_dict(fitted)
    tensors.update({prefix + name: tensor for name, tensor in own.items()})


def mean_of(results: Sequence[Result], *keys: str) -> dict[str, float]:
    """The mean of each key over the results that have it. Keys that none has are left out."""
    columns = {key: [r[key] for r in results if r.get(key) is not None] for key in keys}
    return {key: sum(values) / len(values) for key, values in columns.items() if values}
