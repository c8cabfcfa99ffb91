"""The saved form of a model: tensors, and a JSON description of how to build it again.

Weights are a safetensors file with the description as metadata. A checkpoint is a Lightning
checkpoint with the same description, opened with ``weights_only=True``. Neither can run code.
"""

from __future__ import annotations

import dataclasses
import json
import os
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from scatterzoo import __version__
from scatterzoo.core import kinds, upgrade
from scatterzoo.core.errors import UserError, nearest
from scatterzoo.core.files import atomic_write
from scatterzoo.core.places import shipped_models

if TYPE_CHECKING:
    from scatterzoo.core.data import Data
    from scatterzoo.core.task import Task

FORMAT_VERSION = 1
KEY = "scatterzoo"
"""Where the description is, in a weights file's metadata and in a checkpoint."""


@dataclasses.dataclass
class Saved:
    """A model as it was read from ``path``."""

    path: Path
    kind: str
    settings: dict[str, Any]
    facts: dict[str, Any]
    data: dict[str, Any]
    """The ``data`` config of its training, so that it can be evaluated again."""
    tensors: dict[str, Tensor]
    baselines: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def description(self) -> dict[str, Any]:
        return _description(self.kind, self.settings, self.facts, self.data)

    def build(self, task: type[Task] | None = None) -> Task:
        """The model with its weights, in evaluation mode. Leaves the random state alone."""
        from scatterzoo.core.task import Task

        with torch.random.fork_rng(devices=[]):
            model = (task or kinds.resolve(Task, self.kind))(**self.settings, **self.facts)
        try:
            fitted = {n: torch.tensor(v, dtype=torch.float64) for n, v in self.baselines.items()}
            model.load_state_dict({**self.tensors, **fitted})
        except RuntimeError as error:
            raise UserError(
                f"The weights in {self.path} do not fit a {self.kind} model with these settings. "
                f"Settings that shape the weights cannot change after training.\n{error}"
            ) from None
        return model.eval()

    def build_network(self) -> torch.nn.Module:
        builder = kinds.installed("scatterzoo.networks")[self.kind].load()
        with torch.random.fork_rng(devices=[]):
            network = builder({**self.settings, **self.facts})
        named = upgrade.tensors(self.kind, self.tensors).items()
        network.load_state_dict(
            {n.removeprefix("network."): t for n, t in named if n.startswith("network.")}
        )
        return network.eval()


_MIGRATIONS: dict[int, Callable[[Saved], Saved]] = {}
"""``_MIGRATIONS[n]`` turns a model of format ``n`` into one of format ``n + 1``."""


def describe(task: Task, data: Data | None) -> dict[str, Any]:
    """What a file records beside the tensors."""
    facts = data.facts if data else {}
    settings = {key: value for key, value in task.settings.items() if key not in facts}
    checked_facts = {key: task.settings[key] for key in facts}
    about = _description(task.kind, settings, checked_facts, _data_config(data) if data else {})
    fitted = torch.nn.ModuleDict(task.baseline_models).state_dict(prefix="baselines.")
    return {**about, "baselines": {name: tensor.tolist() for name, tensor in fitted.items()}}


def _description(kind: str, settings: dict, facts: dict, data: dict) -> dict[str, Any]:
    versions = {"format_version": FORMAT_VERSION, "version": __version__}
    return {**versions, "kind": kind, "settings": settings, "facts": facts, "data": data}


def _data_config(data: Data) -> dict[str, Any]:
    """The config that builds ``data`` again, without the folders of this machine."""
    settings = {k: v for k, v in data.settings.items() if k not in ("data_dir", "cache_dir")}
    return {"kind": data.kind, **settings}


def save(task: Task, path: str | os.PathLike[str], data: Data | None = None) -> None:
    """Write ``task`` so that ``scatterzoo.load`` opens it. With ``data``, ``evaluate`` does too."""
    write(path, task.state_dict(), describe(task, data))


def write(path: str | os.PathLike[str], tensors: dict[str, Tensor], description: dict) -> None:
    # Copies, because safetensors refuses tied weights.
    copies = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    with atomic_write(path) as partial:
        partial.write_bytes(safetensors.torch.save(copies, {KEY: json.dumps(description)}))


def read(weights: str | os.PathLike[str]) -> Saved:
    """Read a run folder, a weights file, a checkpoint or a shipped model."""
    path = _locate(weights)
    if path.suffix == ".ckpt":
        return from_checkpoint(read_checkpoint(path), path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(KEY)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path} is cut off or is not a safetensors file ({error}). Copy it again, or give a "
            "run's model.safetensors."
        ) from None
    return _interpret(path, text, tensors)


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore"):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} holds more than tensors and plain values, so scatterzoo did not write it. "
            "Nothing in it was run. Give a run's checkpoints/last.ckpt."
        ) from None
    except (PermissionError, FileNotFoundError):
        raise
    except Exception:  # A damaged archive can fail in any of the reader's layers.
        raise UserError(f"{path} is cut off or is not a checkpoint. Copy it again.") from None
    return checkpoint if isinstance(checkpoint, dict) else {}


def from_checkpoint(checkpoint: dict[str, Any], path: Path) -> Saved:
    return _interpret(path, checkpoint.get(KEY), checkpoint.get("state_dict", {}))


def _locate(weights: str | os.PathLike[str]) -> Path:
    path, shipped = Path(weights).expanduser(), shipped_models()
    inside = (path / "model.safetensors", path / "checkpoints" / "last.ckpt")
    for candidate in (path, *inside, shipped.get(str(weights))):
        if candidate and candidate.is_file():
            return candidate
    if path.is_dir():
        raise UserError(f"{path} holds no model.safetensors. Give the folder of a training run.")
    raise UserError(
        f"{weights} is not a run folder, a file or a shipped model. {nearest(weights, shipped)}"
    )


def _interpret(path: Path, text: object, tensors: dict[str, Tensor]) -> Saved:
    if not isinstance(text, str):
        raise UserError(f"{path} was not saved by scatterzoo: it names no kind of model.")
    try:
        about = json.loads(text)
        version = int(about["format_version"])
        if version <= FORMAT_VERSION:
            parts = (dict(about[key]) for key in ("settings", "facts", "data"))
            saved = Saved(path, str(about["kind"]), *parts, tensors=tensors)  # type: ignore[misc]
            saved.baselines = about.get("baselines", {})
            saved.data = upgrade.data_config(saved.data)
            for step in range(version, FORMAT_VERSION):
                saved = _MIGRATIONS[step](saved)
            return saved
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"The description in {path} is damaged ({error!r}). Copy it again."
        ) from None
    raise UserError(
        f"{path} has format {version}, from scatterzoo {about.get('version')}. This version "
        f"({__version__}) reads up to format {FORMAT_VERSION}: upgrade scatterzoo."
    )
