"""Data and tasks from their configs, new or fine-tuned."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from scatterzoo.app import schema
from scatterzoo.app.config import Config
from scatterzoo.app.terminal import say
from scatterzoo.core import kinds, places, upgrade, weights
from scatterzoo.core.data import Data, derive_seed
from scatterzoo.core.errors import UserError, nearest
from scatterzoo.core.settings import names
from scatterzoo.core.task import Task


def make_data(config: Mapping[str, Any], data_dir: Path | None, cache_dir: Path | None) -> Data:
    settings = {"data_dir": places.data_dir(data_dir), "cache_dir": places.cache_dir(cache_dir)}
    settings = {**upgrade.data_config(config), **settings}
    return kinds.resolve(Data, _kind("data", settings))(**settings)


def new_task(run: schema.Run, data: Data) -> Task:
    """A task for the start of a run."""
    settings = dict(run.model)
    task_class = kinds.resolve(Task, _kind("model", settings))
    facts = data.facts
    if foreign := [key for key in facts if key not in names(task_class)]:
        raise UserError(
            f"A {task_class.kind} model does not fit {data.kind} data: it has no use for "
            f"{', '.join(foreign)}. Start from an experiment: `scatterzoo list` shows them."
        )
    if fixed := [key for key in facts if key in settings]:
        raise UserError(f"model.{fixed[0]} comes from the data. Remove it from the config.")
    torch.manual_seed(derive_seed(run.seed, "weights"))
    task = task_class(**settings, **facts)
    with torch.no_grad():
        task.prepare(data)
        if run.init_from:
            notes = task.inherit(weights.read(run.init_from).build())
            lines = [f"Starting from {run.init_from}:", *(notes or ["every weight is taken over"])]
            say("\n  ".join(lines))
    return task


def inherit_architecture(config: Config, chosen: Collection[str]) -> None:
    """When fine-tuning, take the trained model's shape, except for the settings in ``chosen``."""
    if not config["init_from"]:
        return
    source, model = weights.read(str(config["init_from"])), config["model"]
    if source.kind != model.get("kind"):
        raise UserError(
            f"init_from={config['init_from']} is a {source.kind} model, but this experiment trains "
            f"a {model.get('kind')} model. Choose an experiment of the same kind."
        )
    for key in kinds.resolve(Task, source.kind).architecture:
        if key in source.settings:
            model[key] = _inherited(source.settings[key], model.get(key), f"model.{key}", chosen)


def _inherited(theirs: Any, ours: Any, key: str, chosen: Collection[str]) -> Any:
    if key in chosen:
        return ours
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return {k: _inherited(v, ours.get(k), f"{key}.{k}", chosen) for k, v in theirs.items()}
    return theirs


def freeze(task: Task, patterns: str | list[str] | None) -> None:
    """Fix the parameters that match a shell-style pattern, or lie in a module that does."""
    if not patterns:
        return
    parameters = dict(task.named_parameters())
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matched = [
            tensor
            for name, tensor in parameters.items()
            if any(fnmatchcase(name, p) for p in (pattern, f"{pattern}.*", f"*.{pattern}.*"))
        ]
        if not matched:
            modules = {".".join(name.split(".")[:n]) for name in parameters for n in (1, 2)}
            raise UserError(f"freeze={pattern} matches no parameter. {nearest(pattern, modules)}")
        for tensor in matched:
            tensor.requires_grad_(False)
    frozen = sum(not tensor.requires_grad for tensor in parameters.values())
    if frozen == len(parameters):
        raise UserError(f"freeze={patterns} leaves nothing to train. Use a narrower pattern.")
    for module in task.modules():  # A frozen normalisation keeps its running statistics too.
        if getattr(module, "track_running_stats", False) and any(
            not tensor.requires_grad for tensor in module.parameters()
        ):
            module.eval()
    say(f"{frozen} of {len(parameters)} parameter tensors are frozen.")


def _kind(section: str, settings: dict[str, Any]) -> str:
    if "kind" not in settings:
        raise UserError(f"The {section} config needs a `kind`, the name that its class declares.")
    return str(settings.pop("kind"))
