"""What happens around each optimizer step: seeding, the check for NaN, and clipping."""

import warnings
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from scatterzoo import gradflow
from scatterzoo.app import hardware
from scatterzoo.app.folder import RunFolder
from scatterzoo.core.data import derive_seed
from scatterzoo.core.errors import UserError
from scatterzoo.core.task import Task


def check_gradients(task: Task, batch: Any) -> None:
    """Warn if the gradient of the loss on ``batch`` is cut, missing or not finite."""
    report = gradflow.explain(lambda: task.loss(batch)["loss"], task)
    if not report.ok:
        warnings.warn(
            "the first batch's gradient is not whole (check_gradients=false turns this check off)."
            f"\n{report}",
            stacklevel=1,
        )


class Guard(Callback):
    """Makes each step's noise a function of its number, and stops before NaN reaches a weight."""

    def __init__(
        self, task: Task, folder: RunFolder, seed: int, first_batch: int, clip: float | None
    ) -> None:
        self.task, self.folder, self.seed, self.clip = task, folder, seed, clip
        self.first_batch = first_batch
        self._seen: list[tuple[int, Any]] = []  # The number and content of this step's batches.
        self._loss: Tensor | float = 0.0

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._seen.append((self.first_batch + batch_idx, batch))
        self._reseed(self.first_batch + batch_idx)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        self._loss = self._loss + loss.detach()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        norm = get_total_norm([p.grad for p in parameters if p.grad is not None], foreach=None)
        # A float16 loss scaler overflows on purpose now and then, and skips that step itself.
        scaled = getattr(trainer.precision_plugin, "scaler", None) is not None
        faults = [not torch.as_tensor(self._loss).isfinite(), not (scaled or norm.isfinite())]
        bad_loss, bad_gradient = hardware.highest([int(f) for f in faults], self.task.device)
        if bad_loss or bad_gradient:
            raise UserError(self._explain(trainer, "loss" if bad_loss else "gradient"))
        if self.clip:
            clip_grads_with_norm_(parameters, self.clip, norm)
        self._seen, self._loss = [], 0.0

    def _reseed(self, number: int) -> None:
        seed = derive_seed(self.seed, "noise", number, hardware.ranks()[0])
        torch.default_generator.manual_seed(
            seed
        )  # torch.manual_seed is slow: it does every device.
        if self.task.device.type != "cpu":
            torch.get_device_module(self.task.device).manual_seed(seed)

    def _explain(self, trainer: Trainer, what: str) -> str:
        lines = [f"The {what} is not finite at step {self.task.global_step + 1}."]
        for number, batch in self._seen:
            self._reseed(number)

            def loss(batch: Any = batch) -> Tensor:
                with trainer.precision_plugin.forward_context():
                    return type(self.task).loss(self.task, batch)["loss"]  # Not the compiled one.

            if cause := gradflow.explain(loss, self.task).non_finite:
                lines.append(str(cause))
                break
        lines.append("Check the data for extreme values, or lower optimizer.lr.")
        if self.folder.checkpoint.exists():
            lines.append(f"The last good checkpoint is kept: {self.folder.checkpoint}")
        return "\n".join(lines)
