"""``resume=``: a run's config from its folder, and its checkpoint made ready for this Trainer."""

import copy
import math
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping

from scatterzoo.app import config, targets
from scatterzoo.app.completion import KIND_KEYS, Config, replace_logger
from scatterzoo.app.folder import RunFolder, is_path
from scatterzoo.app.overrides import apply
from scatterzoo.app.request import GROUPS, Request
from scatterzoo.core import kinds
from scatterzoo.core.data import Data
from scatterzoo.core.errors import UserError
from scatterzoo.core.resuming import loop_state

_FREE_GROUPS = ("trainer", "logger", "callbacks")
_FREE = (
    *(*_FREE_GROUPS, "monitor.patience", "data_dir", "cache_dir", "test"),
    *("checkpoint_seconds", "compile", "threads", "workers"),
)


def resumed_config(run_dir: str, request: Request) -> Config:
    """The saved config, changed by the words that may change it. Its targets are confirmed."""
    path = Path(run_dir).expanduser().absolute()
    folder = RunFolder(path.parents[1] if path.suffix == ".ckpt" and path.is_file() else path)
    if path.is_file() and path != folder.checkpoint:
        raise UserError(
            f"A run resumes from checkpoints/last.ckpt. For {path.name}, use init_from."
        )
    settings = config.with_run_defaults(folder.read_config())
    settings["run_dir"] = str(folder.path)
    pairs = {key: value for key, value in request.pairs().items() if not key.startswith("hydra.")}
    given = _choose_groups(settings, pairs, request)

    files = [f"data.{key}" for key, value in settings["data"].items() if is_path(value)]
    changeable = [*_FREE, *files]  # The files may have moved.
    for key, value in pairs.items():
        before = copy.deepcopy(settings)
        given += apply(settings, {key: value}, extend=_FREE_GROUPS)
        free = any(f"{key.lstrip('~')}.".startswith(f"{name}.") for name in changeable)
        if settings != before and not free:
            raise UserError(
                f"{key} cannot change on resuming; {', '.join(changeable)} can. To train these "
                "weights with other settings, start a new run with init_from."
            )
    targets.confirm(settings, given, folder.config)
    replace_logger(settings["logger"], pairs)
    return settings


def _choose_groups(settings: Config, pairs: dict[str, str], request: Request) -> list:
    """Act on the words that choose a config group, and return the targets that those name."""
    recipe = ("experiment", *KIND_KEYS)
    groups = {group: pairs.pop(group) for group in (*recipe, *_FREE_GROUPS) if group in pairs}
    if not groups:
        return []
    if (fixed := [group for group in recipe if group in groups]) and not kinds.targets(settings):
        raise UserError(
            f"{fixed[0]} cannot change on resuming. To train these weights with other settings, "
            "start a new run with init_from."
        )
    words = [f"{group}={name}" for group, name in groups.items()]
    chosen = set(GROUPS if "experiment" in groups else groups)
    rest = {key: value for key, value in settings.items() if key not in chosen}
    fresh = config.compose_groups(Request(words, request.config_dirs), rest)
    for group in {"logger", "callbacks"} & set(groups):
        named = kinds.targets(fresh[group])
        if not named or named != kinds.targets(settings[group]):  # The same keep their arguments.
            settings[group] = fresh[group]
    if "trainer" in groups:  # Only where to run: the recipe's length and clipping stay.
        settings["trainer"] |= {key: fresh["trainer"][key] for key in config.PLACEMENT}
    return kinds.targets({key: value for key, value in fresh.items() if key in chosen})


class Resume(Callback):
    """Fits a checkpoint to what may have changed: devices, accumulation, patience and the time."""

    def __init__(self, stopping: EarlyStopping | None) -> None:
        self.stopping = stopping

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        data, step = trainer.datamodule, checkpoint["global_step"]  # type: ignore[attr-defined]
        whole_epochs = (
            isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1
        )
        if isinstance(data, Data) and pl_module.automatic_optimization and whole_epochs:
            batches = step * trainer.accumulate_grad_batches
            epoch, position = divmod(batches, len(data.train_dataloader()))
            checkpoint["loops"]["fit_loop"] |= loop_state(epoch, position, batches, step)
        states = checkpoint["callbacks"]
        states.pop("Timer", None)
        if self.stopping:
            best, state = states["BestWeights"], self.stopping.state_dict()
            if not math.isnan(score := best["metrics"].get(self.stopping.monitor, math.nan)):
                state |= {"best_score": torch.tensor(score), "wait_count": best["stale"]}
            states[self.stopping.state_key] = state

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(c.wait_count >= max(c.patience, 1) for c in trainer.early_stopping_callbacks):
            trainer.should_stop = True  # Lightning would train on to the next validation.
