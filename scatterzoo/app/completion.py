"""Completing a config: today's names for its keys, and the constructors' defaults."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from scatterzoo.app.targets import locate
from scatterzoo.core import kinds, places, renamed, settings
from scatterzoo.core.data import Data
from scatterzoo.core.optimization import NAMED
from scatterzoo.core.task import Task

Config = dict[str, Any]

KIND_KEYS = {"model": "kind", "data": "kind", "optimizer": "name", "scheduler": "name"}
LOGGERS = ("tensorboard", "csv", "none")
_BASES: dict[str, Any] = {"model": Task, "data": Data}


def complete(
    config: Config, typed: Collection[str] = (), quote: Callable[[Any], Any] = lambda value: value
) -> Config:
    """No ``_target_`` is acted on, so ``config`` may come from a saved file.

    The defaults pass through ``quote``, for a config that has yet to be resolved.
    """
    config = renamed.config(config, typed)
    for section, base in _BASES.items():
        part = config.get(section) or {}
        if "kind" in part and "_target_" not in part:
            cls = kinds.resolve(base, str(part["kind"]))
            usual = settings.defaults(base) | settings.defaults(cls)
            taken = set(settings.names(cls)) - set(places.FOLDERS)
            usual = {"kind": part["kind"]} | {k: v for k, v in usual.items() if k in taken}
            config[section] = _merged(quote(usual), part, {"", *settings.groups(cls)})
    return config


def _merged(usual: Any, given: Any, groups: Collection[str], key: str = "") -> Any:
    """``given`` over ``usual``. Of a group of settings, or a list by position, it may be a part."""
    if isinstance(usual, list) and isinstance(given, dict):
        items = {str(position): item for position, item in enumerate(usual)}
        return list((items | given).values()) if given.keys() <= items.keys() else given
    if not (key in groups and isinstance(usual, dict) and isinstance(given, dict)):
        return given
    inner = {
        k: _merged(usual.get(k), v, groups, f"{key}.{k}".lstrip(".")) for k, v in given.items()
    }
    return usual | inner


def settings_of(section: str, kind: str | None) -> list[str]:
    """The keys that a model or data of this kind takes."""
    return ["kind", *settings.names(kinds.resolve(_BASES[section], kind))] if kind else []


def replace_by_targets(config: Config, typed: Collection[str]) -> None:
    """Where a ``_target_`` takes the place of one of our parts, drop what only that part took."""
    replace_logger(config["logger"], typed)
    for section, key in KIND_KEYS.items():
        part = config.get(section) or {}
        if "_target_" not in part or key not in part or f"{section}.{key}" in typed:
            continue
        name = part.pop(key)
        ours = kinds.resolve(_BASES[section], name) if section in _BASES else NAMED[section][name]
        theirs = locate(part["_target_"], f"{section}._target_")
        checked = inspect.isclass(theirs) and issubclass(theirs, settings.Configurable)
        taken = settings.names(theirs) if checked else inspect.signature(theirs).parameters
        for setting in set(settings.names(ours)) - set(taken):
            if f"{section}.{setting}" not in typed:
                part.pop(setting, None)


def replace_logger(logger: Config, typed: Collection[str]) -> None:
    if kinds.targets(logger) and logger.get("name") in LOGGERS and "logger.name" not in typed:
        del logger["name"]
