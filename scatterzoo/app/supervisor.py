"""What happens between optimizer steps: logging, validation, checkpoints and stopping."""

import math
import os
import signal
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.utilities import move_data_to_device
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from scatterzoo.app import hardware, state
from scatterzoo.app.folder import RunFolder
from scatterzoo.app.terminal import Stopped, is_first_process, number, say
from scatterzoo.app.validation import Validation
from scatterzoo.core import weights

_SAVING_SHARE = 0.05  # Of the time, at most, goes to the checkpoints of very short epochs.


@dataclass(frozen=True)
class Plan:
    """When things happen, in optimizer steps unless the name says otherwise."""

    steps: int
    seconds: float
    epoch: int
    validate_every: int
    log_every: int
    checkpoint_seconds: float


class Supervisor(Callback):
    """Acts only between steps, where the state is whole and the same on every rank."""

    def __init__(self, validation: Validation, folder: RunFolder, plan: Plan, bar: bool) -> None:
        self.validation, self.folder, self.plan = validation, folder, plan
        self.task, self.state = validation.task, validation.state
        self.description = weights.describe(self.task, validation.data)
        console = Console(stderr=True)
        self._bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=console,
            transient=True,
            disable=not (bar and console.is_terminal and is_first_process()),
        )
        self._row = self._bar.add_task("train", total=plan.steps, completed=self.state.step)
        self._logged: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._signal = 0
        self._saving_seconds = 0.0
        self._deadline = time.monotonic() + plan.seconds
        self._clock = time.monotonic(), time.process_time()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.state.scaler:
            trainer.precision_plugin.load_state_dict(self.state.scaler)
        self.state.average = move_data_to_device(self.state.average, self.task.device)
        if threading.current_thread() is threading.main_thread():
            for kind in (signal.SIGINT, signal.SIGTERM):  # Lightning puts the old handlers back.
                signal.signal(kind, self._on_signal)
        self._clock = time.monotonic(), time.process_time()
        if self.state.step == 0:
            self.validation.take_snapshot()
            self.checkpoint(trainer)
        self._bar.start()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        for key, value in outputs.items():  # Lightning has divided the loss among the batches.
            scale = trainer.accumulate_grad_batches if key == "loss" else 1
            self._logged[f"train/{key}"].append(torch.as_tensor(value).detach() * scale)
        if self.task.global_step == self.state.step:
            return  # Still accumulating.
        step = self.state.step = self.task.global_step
        self.validation.update_average()
        self._bar.update(self._row, completed=step)

        late = self._out_of_time()
        validating = step % self.plan.validate_every == 0 or step == self.plan.steps or late
        if validating or step % self.plan.log_every == 0:
            self._log_training(trainer)
        if validating:
            self.validate(trainer)

        waited = time.monotonic() - self._clock[0]
        epoch_due = step % self.plan.epoch == 0 and waited * _SAVING_SHARE >= self._saving_seconds
        due = validating or epoch_due or waited >= self.plan.checkpoint_seconds
        save, stop = hardware.highest([int(due), self._signal], self.task.device)
        if save or stop:
            self.checkpoint(trainer)
        if stop:
            self._stop(trainer, stop)
        trainer.should_stop = self.state.finished_early or late

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_bar()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close_bar()

    def validate(self, trainer: Trainer) -> None:
        metrics = self.validation.run()
        self._log(trainer, metrics)
        best = self.state.best_step == self.state.step
        if best and trainer.is_global_zero:
            weights.write(self.folder.weights, self.state.best_weights, self.description)
        watched = self.validation.monitor.metric
        shown = {
            key: curve[-1][1] for key, curve in self.state.curves.items() if key == "train/loss"
        }
        shown |= {key: metrics[key] for key in (watched, *list(metrics)[:2])}
        values = "  ".join(f"{key} {number(value)}" for key, value in shown.items())
        step = f"{self.state.step:>{len(str(self.plan.steps))}}/{self.plan.steps}"
        say(f"step {step}  {values}{'  (best)' * best}")

    def checkpoint(self, trainer: Trainer) -> None:
        now = time.monotonic(), time.process_time()
        self.state.seconds += now[0] - self._clock[0]
        self.state.cpu_seconds += now[1] - self._clock[1]
        self._clock = now
        if trainer.is_global_zero:
            self.state.optimizer = trainer.optimizers[0].state_dict()["state"]
            self.state.scaler = trainer.precision_plugin.state_dict()
            state.save(self.folder.checkpoint, self.state, self.task.state_dict(), self.description)
        self._saving_seconds = time.monotonic() - now[0]

    def _out_of_time(self) -> bool:
        if self.plan.seconds == math.inf:
            return False
        return bool(*hardware.highest([int(time.monotonic() >= self._deadline)], self.task.device))

    def _log_training(self, trainer: Trainer) -> None:
        means = {key: torch.stack(values).float().mean() for key, values in self._logged.items()}
        self._logged.clear()
        rate = max(group["lr"] for group in trainer.optimizers[0].param_groups)
        self._log(trainer, {key: mean.item() for key, mean in means.items()} | {"train/lr": rate})
        self._bar.update(self._row, description=f"loss {number(means['train/loss'].item()):<9}")

    def _log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        for key, value in metrics.items():
            self.state.curves.setdefault(key, []).append((self.state.step, value))
        for logger in trainer.loggers:
            logger.log_metrics(metrics, self.state.step)

    def _on_signal(self, kind: int, frame: object) -> None:
        if self._signal and kind == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the step to end.
        if kind == signal.SIGINT and is_first_process():  # A handler must not re-enter print.
            start = b"\n" if self._bar.disable else b"\r\x1b[K"  # The bar is drawn again below.
            os.write(2, start + b"Stopping after this step. Press Ctrl-C again to stop at once.\n")
        self._signal = kind

    def _stop(self, trainer: Trainer, kind: int) -> None:
        trainer.strategy.barrier()
        if not trainer.is_global_zero:
            raise Stopped("", 0)  # A failing status would have the first process killed.
        message = f"Stopped and saved at step {self.state.step}. Go on with:\n  "
        raise Stopped(message + self.folder.resume_command, 128 + kind)

    def _close_bar(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
