"""From overrides to a plain dict, through Hydra, with its errors put in the user's terms."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from scatterzoo.app.request import Request
from scatterzoo.core.errors import UserError, nearest

Config = dict[str, Any]

GROUPS = ("experiment", "model", "data", "optimizer", "scheduler", "trainer", "logger")
_DEFAULT_MODEL = "copynet"
_PATHS = ("run_dir", "data_dir", "cache_dir", "init_from")


def compose(request: Request) -> Config:
    """The whole config of a training run."""
    overrides = hydra_overrides(request)
    with hydra_session(overrides):
        composed = hydra.compose("config", overrides, return_hydra_config=True)
        with open_dict(composed):
            choices = composed.pop("hydra").runtime.choices
        return plain(composed, choices)


def hydra_overrides(request: Request) -> list[str]:
    """The request as Hydra wants it. Without an experiment, a model names its own default one."""
    pairs = request.pairs()
    if "experiment" not in pairs:
        model = pairs.pop("model", _DEFAULT_MODEL)
        if all(name in request.choices("experiment") for name in model.split(",")):
            pairs = {"experiment": model, **pairs}
        else:
            pairs = {"model": model, **pairs}
    for group in GROUPS:
        if group in pairs and re.fullmatch(r"[\w./,-]*", pairs[group]):
            for name in pairs[group].split(","):
                choose(request, group, name)
    overrides = [_override(key, value, request.multirun) for key, value in pairs.items()]
    return [*overrides, *_search_path(request)]


def _search_path(request: Request) -> list[str]:
    folders = ",".join(literal(f"file://{folder}") for folder in request.config_dirs)
    return [f"hydra.searchpath=[{folders}]"] if folders else []


def choose(request: Request, group: str, name: str) -> Path:
    choices = request.choices(group)
    if (path := choices.get(name.removesuffix(".yaml"))) is None:
        raise UserError(f"There is no {group} called {name!r}. {nearest(name, choices)}")
    return path


def literal(text: str) -> str:
    """``text`` quoted so that Hydra takes it as it is."""
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(escaped, Quote.single).with_quotes()


def _override(key: str, value: str, sweeping: bool) -> str:
    """Paths are quoted, since Hydra's grammar has other uses for ``=``, spaces and brackets."""
    word = f"{key}={value}"
    if key.startswith("~") and not value:
        return key
    try:
        parsed = OverridesParser.create().parse_override(word)
    except (OverrideParseException, HydraException):
        if value.startswith(("[", "{")) and not _exists(value):
            raise UserError(
                f"Cannot read {word}. A list is written [a,b], a dict {{a:1}}."
            ) from None
        return f"{key}={literal(value)}"
    is_path = key in _PATHS and value != "null" and not value.startswith(("'", '"'))
    if parsed.is_sweep_override() and not _exists(value):
        if sweeping:
            return word
        if not is_path:
            raise UserError(
                f"{word} gives several values. Add --multirun to train once for each, or write "
                f"a list as {key}=[{value}]."
            )
    if (is_path and "${" not in value) or (_exists(value) and not value.isalnum()):
        return f"{key}={literal(value)}"
    return word


def _exists(value: str) -> bool:
    try:
        return bool(value) and Path(value).exists()
    except OSError:  # Too long to be a name.
        return False


@contextmanager
def hydra_session(overrides: list[str]) -> Iterator[None]:
    with hydra.initialize_config_module("scatterzoo.configs", version_base="1.3"):
        try:
            yield
        except (HydraException, OmegaConfBaseException, YAMLError) as error:
            raise UserError(_explain(error, overrides)) from None


def _explain(error: Exception, overrides: list[str]) -> str:
    if unknown := re.match(r"Could not override '(?!.*No match)([^']+)'", str(error), re.DOTALL):
        groups = [o.split(",")[0] for o in overrides if o.partition("=")[0] in GROUPS]
        groups += [o for o in overrides if o.startswith("hydra.searchpath")]
        known = _flatten(OmegaConf.to_container(hydra.compose("config", groups)))
        return _unknown(unknown[1], [*known, *GROUPS, "resume"])
    return str(error).split("\nConfig search path")[0].strip()


def _unknown(key: str, known: list[str]) -> str:
    moved = [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")]
    hint = f"Did you mean {' or '.join(moved)}?" if moved else nearest(key, dict.fromkeys(known))
    return f"There is no setting {key}. {hint}"


def plain(config: DictConfig, choices: Mapping[str, str]) -> Config:
    """``config`` as plain values, with interpolations resolved and the run named."""
    config.name = config.name or choices["experiment"] or choices["model"]
    if missing := sorted(OmegaConf.missing_keys(config)):
        raise UserError(f"This experiment needs {' and '.join(f'{key}=...' for key in missing)}")
    return OmegaConf.to_container(config, resolve=True)  # type: ignore[return-value]


def group_config(request: Request, group: str, name: str, part: str | None = None) -> Config:
    """The section ``part`` or ``group`` that ``group=name`` gives. Required values stay ``???``."""
    choose(request, group, name)
    overrides = [f"{group}={name}", *_search_path(request)]
    with hydra_session(overrides):
        section = hydra.compose("config", overrides)[part or group]
        return OmegaConf.to_container(section, resolve=True)  # type: ignore[return-value]


def apply(config: Config, pairs: Mapping[str, str]) -> None:
    """Change ``config`` by overrides, without Hydra's composition and without interpolation.

    This is for configs that come from files, which must not be able to call a resolver.
    """
    for key, value in pairs.items():
        if key not in (known := _flatten(config)):
            raise UserError(_unknown(key, known))
        *parents, last = key.split(".")
        section = config
        for parent in parents:
            section = section[parent]
        word = _override(key, value, sweeping=False)
        parsed = OverridesParser.create().parse_override(word).value()
        section[last] = value if word == f"{key}={literal(value)}" else parsed


def _flatten(config: Any, prefix: str = "") -> list[str]:
    if not isinstance(config, dict):
        return []
    return [
        name
        for key, value in config.items()
        for name in (f"{prefix}{key}", *_flatten(value, f"{prefix}{key}."))
    ]
