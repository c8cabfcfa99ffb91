"""The names that earlier releases saved and typed, and what they are called now."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

RUN_SETTINGS = {"average": "ema_decay"}

_LAYER = "network.decoder.layers.*."
TENSORS: dict[str, dict[str, str]] = {
    "copynet": {
        "network.decoder.source.": "network.decoder.keys_and_values.",
        f"{_LAYER}own.": f"{_LAYER}self_attention.",
        f"{_LAYER}own_output.": f"{_LAYER}self_attention_output.",
        f"{_LAYER}query.": f"{_LAYER}cross_attention.",
        f"{_LAYER}source_output.": f"{_LAYER}cross_attention_output.",
    },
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

A ``*`` is any number. The first that fits applies. No name of today may start like an old one.
"""

DATA_SETTINGS = {kind: {"hide": "word_dropout"} for kind in ("e2e", "inflection", "rules", "text")}
"""For each kind of data, its renamed settings."""


def tensors(kind: str, saved: Mapping[str, T]) -> dict[str, T]:
    return {_replace(name, TENSORS.get(kind, {}).items()): t for name, t in saved.items()}


def released_name(kind: str, name: str) -> str:
    """What the tensor called ``name`` was called in format 1."""
    return _replace(name, [(new, old) for old, new in TENSORS.get(kind, {}).items()])


def _replace(name: str, starts: Iterable[tuple[str, str]]) -> str:
    for before, after in starts:
        if found := re.match(re.escape(before).replace(r"\*", r"(\d+)"), name):
            return after.replace("*", "".join(found.groups())) + name[found.end() :]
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
