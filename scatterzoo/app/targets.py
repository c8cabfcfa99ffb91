"""``_target_``: acted on from the command line and config folders, never from a saved file."""

import importlib.util
import shlex
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import hydra.utils
from hydra.errors import InstantiationException

from scatterzoo.core.errors import UserError
from scatterzoo.core.kinds import targets


def locate(name: str, key: str) -> Any:
    """The class or function called ``name``. Its module may be in the working folder."""
    top = name.partition(".")[0]
    if name.startswith("lightning.pytorch."):
        ours = name.replace("lightning.pytorch", "pytorch_lightning", 1)
        raise UserError(f"Lightning's two packages do not mix. Write {key}={ours}.")
    here = Path(f"{top}.py").is_file() or Path(top).is_dir()
    if top and here and top not in sys.modules and not importlib.util.find_spec(top):
        sys.path.append(str(Path.cwd()))
        importlib.invalidate_caches()
    try:
        return hydra.utils.get_object(name)
    except (ImportError, ValueError) as error:
        raise UserError(
            f"Cannot import {key}={name}: {error.__cause__ or error}. Write it as MODULE.NAME, "
            "with the module installed or in the working folder."
        ) from error


def instantiate(config: Any, key: str, **arguments: Any) -> Any:
    """``config`` with each ``_target_`` called. It must have been composed or confirmed."""
    if not (found := targets(config, f"{key}.")):
        return config
    for where, name in found:
        locate(name, where)
    try:
        return hydra.utils.instantiate(config, _convert_="all", **arguments)
    except InstantiationException as error:
        raise UserError(f"Cannot make {key}: {error.__cause__ or error}") from error


def confirmations(config: Mapping[str, Any]) -> list[str]:
    """The words that name each of a config's targets."""
    return [f"{key}={name}" for key, name in targets(config)]


def confirm(
    config: Mapping[str, Any], given: Iterable[tuple[str, str]], source: Path | str
) -> None:
    """Refuse any target in a config from ``source`` that the user has not ``given`` again."""
    said = {f"{key}={name}" for key, name in given}
    if asked := [word for word in confirmations(config) if word not in said]:
        raise UserError(
            f"{source} names code to run, which a saved file may not choose. If you trust it, "
            f"name it again, by its config group or by adding: {shlex.join(asked)}"
        )
    for key, section in config.items():
        if targets(section) and "${" in repr(section):  # Hydra would resolve it.
            raise UserError(f"{source} has an interpolation under {key}. Write its value there.")
