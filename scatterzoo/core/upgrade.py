"""The names that earlier releases saved and typed, and what they are called now."""

from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

TENSORS: dict[str, dict[str, str]] = {
    "copynet": {},
    # --
    "stn": {},
    # --
    "symmetric": {},
    "symmetric_energy": {},
    "symmetric_covariance": {},
    # --
    "keyframes": {},
    "keyframes_planted": {},
}
"""For each kind of model, the start of a tensor's name in format 1, and what replaces it.

The first that fits applies. No name of today may start like an old one.
"""

_TEXT = {"hide": "word_dropout"}
DATA_SETTINGS: dict[str, dict[str, str]] = {}
"""For each kind of data, its renamed settings."""


def tensor_name(kind: str, name: str) -> str:
    for old, new in TENSORS.get(kind, {}).items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def tensors(kind: str, saved: Mapping[str, T]) -> dict[str, T]:
    return {tensor_name(kind, name): tensor for name, tensor in saved.items()}


def data_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """An old name wins over the new one, which only a packaged config can have set beside it."""
    renamed = DATA_SETTINGS.get(config.get("kind", ""), {})
    moved = {new: config[old] for old, new in renamed.items() if old in config}
    return {**{key: value for key, value in config.items() if key not in renamed}, **moved}
