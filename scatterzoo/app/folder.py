"""A run's folder: claiming it, and what is where."""

import itertools
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import yaml

from scatterzoo.core.errors import UserError
from scatterzoo.core.files import atomic_write


def new_folder(name: str) -> Path:
    """Make ``runs/NAME/DATE-TIME``, with a number after it if another run got there first."""
    stem = Path("runs", name, time.strftime("%Y-%m-%d-%H%M%S")).absolute()
    stem.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = stem if number == 1 else Path(f"{stem}-{number}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def weights(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

    @property
    def resume_command(self) -> str:
        return f"scatterzoo train {shlex.quote(f'resume={self.path}')}"

    def check_unused(self) -> None:
        if self.config.exists():
            raise UserError(
                f"{self.path} already holds a run. Choose another run_dir, or go on with that run: "
                f"{self.resume_command}"
            )
        if self.path.is_file() or any(
            path.exists() for path in (self.weights, self.checkpoint, self.metrics)
        ):
            raise UserError(f"{self.path} is already in use. Choose another run_dir.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The lock goes with the process, however that ends."""
        self.checkpoint.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.checkpoint.with_name(".lock"))
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.path}. Stop it first.") from None
        try:
            for folder in (self.path, self.checkpoint.parent):
                for leftover in folder.glob(".partial-*"):
                    leftover.unlink()
            yield
        finally:
            lock.release()

    def write_config(self, config: dict[str, Any]) -> None:
        with atomic_write(self.config) as partial:
            partial.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), "utf-8")

    def read_config(self) -> dict[str, Any]:
        """The config as plain YAML: no tags, interpolations or targets are acted on."""
        if not self.config.is_file():
            raise UserError(f"{self.path} holds no config.yaml, so there is no run to resume.")
        try:
            config = yaml.safe_load(self.config.read_bytes())
        except yaml.YAMLError as error:
            raise UserError(f"{self.config} is not plain YAML: {error}") from None
        if not isinstance(config, dict):
            raise UserError(f"{self.config} is not the config of a scatterzoo run.")
        return config
