"""One training run, new or resumed, from its config to its metrics."""

import math
import os
import signal
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader

from scatterzoo.app import building, hardware, report, schema, scoring, state
from scatterzoo.app.config import Config
from scatterzoo.app.folder import RunFolder, new_folder
from scatterzoo.app.guard import Guard, check_gradients
from scatterzoo.app.optimization import Optimization
from scatterzoo.app.supervisor import Plan, Supervisor
from scatterzoo.app.terminal import Stopped, is_first_process, print_metrics, say
from scatterzoo.app.validation import Validation
from scatterzoo.core import weights
from scatterzoo.core.batches import TrainingBatches
from scatterzoo.core.errors import UserError
from scatterzoo.core.files import write_json
from scatterzoo.core.settings import check


class Outcome(NamedTuple):
    metrics: dict[str, float]
    hardware: str


def train(config: Config, *, resume: bool = False) -> Outcome:
    """Train, test and report."""
    run = schema.Run(**check(schema.Run, config))
    with hardware.threads(run.threads):
        session = _Session(run, resume)
        first = is_first_process()
        # Whatever a user can get wrong has been checked, so a mistake leaves no folder behind.
        folder = RunFolder(run.run_dir or (new_folder(run.name) if first else Path()))
        with folder.locked() if first else nullcontext():
            if first:
                if not resume:
                    folder.check_unused()
                built = session.as_built(config, folder)
                folder.write_config(built)
                folder.watch_inputs(built["data"])
            try:
                return session.complete(folder)
            except KeyboardInterrupt:
                if not first:
                    raise Stopped("", 0) from None
                message = "Interrupted. Go on from the last checkpoint with:\n  "
                raise Stopped(message + folder.resume_command, 130) from None
            except OSError as error:
                error.add_note(f"Once that is fixed, go on with:\n  {folder.resume_command}")
                raise


class _Session:
    """A run's parts, built and checked."""

    def __init__(self, run: schema.Run, resume: bool) -> None:
        self.run = run
        if run.trainer.max_steps is None and run.trainer.max_epochs is None:
            raise UserError(
                "The run has no end. Set trainer.max_steps or trainer.max_epochs, over which the "
                "learning rate's schedule is spread."
            )
        folder = RunFolder(run.run_dir) if run.run_dir else None
        if folder and not resume and is_first_process():
            folder.check_unused()
        self.placement = hardware.placement(run.trainer)
        self.optimization = Optimization(run.optimizer, run.scheduler)
        self.data = building.make_data(run.data, run.data_dir, run.cache_dir)
        if resume and folder and folder.checkpoint.exists():
            saved, self.state = state.load(folder.checkpoint)
            if run.trainer.max_steps is not None and run.trainer.max_steps < self.state.step:
                raise UserError(f"The run is at step {self.state.step}, past trainer.max_steps.")
            self.data.use_facts(saved.facts)
            self.task = saved.build()
            say(f"Resuming from step {self.state.step}.")
        else:
            self.task, self.state = building.new_task(run, self.data), state.State()
        building.freeze(self.task.train(), run.freeze)

        first_batch = TrainingBatches(self.data, run.seed)[0]
        self.validation = Validation(self.task, self.data, self.state, run.monitor, run.average)
        if run.test:
            self.data.size("test")  # A missing file should not wait for the end of training.
        self._notes: list[str] = []
        self._tell_notes()
        if self.state.step == 0 and is_first_process():
            self.task._steps = range(run.trainer.max_steps or 1)
            self.validation.rehearse()
            if run.check_gradients:
                check_gradients(self.task, first_batch)

    def as_built(self, config: Config, folder: RunFolder) -> Config:
        """``config`` with its values checked and its paths absolute."""
        about, run = weights.describe(self.task, self.data), self.run
        places = {"run_dir": folder.path, "data_dir": run.data_dir, "cache_dir": run.cache_dir}
        return {
            **config,
            **{key: path and str(path) for key, path in places.items()},
            "init_from": run.init_from,
            "model": {"kind": about["kind"], **about["settings"]},
            "data": about["data"],
        }

    def complete(self, folder: RunFolder) -> Outcome:
        trainer = self._fit(folder)
        task, state = self.task, self.state
        task.load_state_dict(state.best_weights)
        if trainer.is_global_zero:
            weights.save(task, folder.weights, self.data)
        metrics = dict(state.best_metrics)
        if self.run.test:
            results = scoring.assess(task, self.data, "test", final=True)
            metrics |= scoring.with_intervals(task, results, "test")
            self._tell_notes()
        metrics |= {
            "parameters": sum(tensor.numel() for tensor in task.parameters()),
            "steps": state.step,
            "best_step": state.best_step,
            "train_seconds": state.seconds,
            "train_cpu_seconds": state.cpu_seconds,
        }
        if trainer.is_global_zero:
            write_json(folder.metrics, metrics)
            report.write(folder, self.run.name, self.validation, metrics, self._notes)
            print_metrics(metrics)
            say(f"The weights, metrics and report.html are in {folder.path}")
        return Outcome(metrics, hardware.describe(task.device))

    def _fit(self, folder: RunFolder) -> Trainer:
        """Take the steps that are left, as one Lightning epoch over exactly their batches."""
        run, task, settings = self.run, self.task, self.run.trainer
        precision = hardware.precision(settings)
        trainer = Trainer(
            **self.placement,
            precision=precision,
            max_epochs=1,
            accumulate_grad_batches=settings.accumulate_grad_batches,
            deterministic=settings.deterministic or None,
            logger=self._logger(folder),
            log_every_n_steps=settings.log_every_n_steps,
            default_root_dir=os.devnull,  # Under SLURM, Lightning loads any hpc_ckpt found there.
            use_distributed_sampler=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        # The first process starts the others inside fit(), so nothing here waits for them.
        batches = TrainingBatches(self.data, run.seed, trainer.global_rank, trainer.world_size)
        plan = self._plan(batches)
        steps = range(self.state.step, self.state.step if self.state.finished_early else plan.steps)
        group = settings.accumulate_grad_batches
        loader: DataLoader[Any] = DataLoader(
            batches,  # type: ignore[arg-type]
            batch_size=None,
            sampler=range(steps.start * group, steps.stop * group),
            collate_fn=_as_it_is,
            num_workers=run.workers,
            worker_init_fn=_ignore_interrupts,
            pin_memory=self.placement["accelerator"] == "cuda",
        )
        task._steps = steps
        task._optimization = partial(
            self.optimization,
            steps=steps,
            state=self.state.optimizer,
            fused=precision != "16-mixed",  # A fused step would unscale after Guard has clipped.
        )
        if run.compile:
            task.loss = torch.compile(task.loss)  # type: ignore[method-assign]
        supervisor = Supervisor(self.validation, folder, plan, settings.enable_progress_bar)
        guard = Guard(task, folder, run.seed, steps.start * group, settings.gradient_clip_val)
        trainer.callbacks += [guard, supervisor]  # type: ignore[attr-defined]
        say(f"Training {run.name} in {folder.path}")
        say(self._outline(trainer, plan))
        try:
            trainer.fit(task, loader)
        except SystemExit as stop:  # Lightning's answer to Ctrl-C is to exit without a word.
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise

        task.to(trainer.strategy.root_device)
        if not self.state.best_weights:  # No step was taken.
            supervisor.validate(trainer)
        if self.state.finished_early:
            say(f"Stopped early: no better {run.monitor.metric} in {self.state.stale} validations.")
        elif self.state.step < plan.steps:
            say(f"trainer.max_time is up. To train on:\n  {folder.resume_command}")
        return trainer

    def _plan(self, batches: TrainingBatches) -> Plan:
        settings = self.run.trainer
        epoch = batches.per_epoch / settings.accumulate_grad_batches
        by_epochs = None if settings.max_epochs is None else math.ceil(settings.max_epochs * epoch)
        interval = settings.val_check_interval or 1.0  # As in Lightning, a float counts epochs.
        return Plan(
            steps=min(limit for limit in (settings.max_steps, by_epochs) if limit is not None),
            seconds=schema.seconds(settings.max_time) if settings.max_time else math.inf,
            epoch=math.ceil(epoch),
            validate_every=interval if isinstance(interval, int) else math.ceil(interval * epoch),
            log_every=settings.log_every_n_steps,
            checkpoint_seconds=self.run.checkpoint_seconds,
        )

    def _outline(self, trainer: Trainer, plan: Plan) -> str:
        count = sum(tensor.numel() for tensor in self.task.parameters())
        where = (
            f"{trainer.world_size} x " * (trainer.world_size > 1) + self.placement["accelerator"]
        )
        return (
            f"{count:,} parameters, {plan.steps:,} steps ({plan.epoch:,} an epoch), "
            f"{trainer.precision} on {where}"
        )

    def _logger(self, folder: RunFolder) -> Any:
        if self.run.logger.name == "tensorboard":
            return TensorBoardLogger(folder.path, "tensorboard", "", default_hp_metric=False)
        return self.run.logger.name == "csv" and CSVLogger(folder.path, "csv")

    def _tell_notes(self) -> None:
        for note in self.data.notes():
            if note not in self._notes:
                self._notes.append(note)
                say(f"note: {note}")


def _as_it_is(batch: Any) -> Any:
    return batch


def _ignore_interrupts(worker: int) -> None:
    """Ctrl-C reaches the loader's workers too, and the step in hand still needs them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
