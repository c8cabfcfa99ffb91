"""The names that earlier releases saved and typed, and what they are called now."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

RUN_SETTINGS = {"average": "ema_decay"}

TENSORS: dict[str, dict[str, str]] = {
    "copynet": {
        "network.decoder.source.": "network.decoder.keys_and_values.",
        **{
            f"network.decoder.layers.{layer}.{old}.": f"network.decoder.layers.{layer}.{new}."
            for layer in range(128)
            for old, new in (
                ("own", "self_attention"),
                ("own_output", "self_attention_output"),
                ("query", "cross_attention"),
                ("source_output", "cross_attention_output"),
            )
        },
    },
    # --
    "stn": {},
    # --
    "symmetric": {
        "model.network.": "network.pair_network.",
        "model.": "network.",
        "baseline.": "baselines.linear.",
    },
    "symmetric_energy": {
        "model.network.": "network.pair_network.",
        "model.": "network.",
        "baseline.": "baselines.linear.",
    },
    "symmetric_covariance": {"model.network.": "network.pair_network."},
    # --
    "keyframes": {
        "selector.network.": "network.fcn.",
        "selector.": "network.",
        "linear_baselines.": "baselines.linear.",
    },
    "keyframes_planted": {
        **{
            f"network.{part}.": f"network.fcn.{part}."
            for part in ("blocks", "pointwise", "bottom", "skips", "upsample", "head")
        },
        "classifier.": "network.classifier.",
    },
}
"""For each kind of model, the start of a tensor's name in format 1, and what replaces it.

The first that fits applies. No name of today may start like an old one.
"""

_TEXT = {"hide": "word_dropout"}
DATA_SETTINGS: dict[str, dict[str, str]] = dict.fromkeys(
    ("e2e", "inflection", "rules", "text"), _TEXT
)
"""For each kind of data, its renamed settings."""


def tensor_name(kind: str, name: str) -> str:
    for old, new in TENSORS.get(kind, {}).items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def tensors(kind: str, saved: Mapping[str, T]) -> dict[str, T]:
    return {tensor_name(kind, name): tensor for name, tensor in saved.items()}


def released_name(kind: str, name: str) -> str:
    """What the tensor called ``name`` was called in format 1."""
    for old, new in TENSORS.get(kind, {}).items():
        if name.startswith(new):
            return old + name.removeprefix(new)
    return name


def keys(config: Mapping[str, Any]) -> dict[str, str]:
    """The renamed keys of a run's config, as the command line writes them."""
    data = DATA_SETTINGS.get(str((config.get("data") or {}).get("kind")), {})
    return {**RUN_SETTINGS, **{f"data.{old}": f"data.{new}" for old, new in data.items()}}


def config(saved: Mapping[str, Any], typed: Collection[str] = ()) -> dict[str, Any]:
    """An old name wins over the new one, which a packaged config may have set, unless ``typed``."""
    upgraded = {**saved, "data": dict(saved.get("data") or {})}
    for old, new in keys(saved).items():
        section = upgraded["data"] if old.startswith("data.") else upgraded
        if (name := old.removeprefix("data.")) in section:
            value = section.pop(name)
            if new not in typed:
                section[new.removeprefix("data.")] = value
    return upgraded
