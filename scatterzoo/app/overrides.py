"""A command's words as Hydra overrides, or applied to a saved config."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException

from scatterzoo.app.completion import Config
from scatterzoo.app.request import GROUPS, Request
from scatterzoo.core import renamed
from scatterzoo.core.errors import UserError, nearest
from scatterzoo.core.kinds import targets

_DEFAULT_MODEL = "copynet"
_PATHS = ("run_dir", "data_dir", "cache_dir", "init_from", "hydra.run.dir")
_HABITS = {
    "ckpt_path": "Use resume=RUN_DIR to go on with a run, and weights= to evaluate or predict.",
    "device": "Use trainer=cpu, trainer=gpu or trainer=mps.",
}
"""What to do instead, for settings that users of Lightning will try."""


def for_hydra(request: Request) -> list[str]:
    """The request as Hydra wants it. Without an experiment, a model names its own default one."""
    pairs = request.pairs()
    if "experiment" not in pairs and ("model" in pairs or "model._target_" not in pairs):
        model = pairs.pop("model", _DEFAULT_MODEL)
        if all(name in request.choices("experiment") for name in model.split(",")):
            pairs = {"experiment": model, **pairs}
        else:
            pairs = {"model": model, **pairs}
    for group in GROUPS:
        if group in pairs and re.fullmatch(r"[\w./,-]*", pairs[group]):
            for name in pairs[group].split(","):
                choose(request, group, name)
    # What a section takes is for its constructor to say, so its keys need not be in a file.
    added = {key for key in request.added() if key not in GROUPS and "/" not in key}
    added |= {key for key in pairs if key.partition(".")[0] in GROUPS and key not in GROUPS}
    added |= set(renamed.RUN_SETTINGS)
    overrides = [
        "++" * (key in added and key not in _HABITS) + _override(key, value, request.multirun)
        for key, value in pairs.items()
    ]
    return [*overrides, *search_path(request)]


def search_path(request: Request) -> list[str]:
    folders = ",".join(literal(f"file://{folder}") for folder in request.config_dirs)
    return [f"hydra.searchpath=[{folders}]"] if folders else []


def choose(request: Request, group: str, name: str) -> Path:
    choices = request.choices(group)
    if (path := choices.get(name.removesuffix(".yaml"))) is None:
        raise UserError(f"There is no {group} called {name!r}. {nearest(name, choices)}")
    return path


def escape(value: Any) -> Any:
    """``value`` written so that OmegaConf finds no interpolation in it."""
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def literal(text: str) -> str:
    """``text`` quoted so that Hydra takes it as it is."""
    return QuotedString(escape(text), Quote.single).with_quotes()


def _override(key: str, value: str, sweeping: bool) -> str:
    """Paths are quoted, since Hydra's grammar has other uses for ``=``, spaces and brackets."""
    word = f"{key}={value}"
    if key.startswith("~") and not value:
        return key
    if key in _PATHS and not value:
        raise UserError(f"{key}= has no value. Give one, or leave it out.")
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


def apply(
    config: Config, pairs: Mapping[str, str], extend: Collection[str] = ()
) -> list[tuple[str, str]]:
    """Change ``config`` by overrides, without Hydra's composition and without interpolation.

    This is for configs that come from files, which must not be able to call a resolver. The
    sections ``extend`` take new keys. Returns the targets that the overrides name.
    """
    named = []
    for key, text in pairs.items():
        key = renamed.keys(config).get(key, key)
        *parents, last = key.removeprefix("~").split(".")
        if not parents or parents[0] not in extend:
            refuse_unknown([key.removeprefix("~")], all_keys(config))
        section: Any = config
        for parent in parents:
            place: Any = int(parent) if isinstance(section, list) else parent
            if isinstance(section, dict) and not isinstance(section.get(place), dict | list):
                section[place] = {}
            section = section[place]
        if key.startswith("~"):
            section.pop(last, None)
            continue
        word = _override(key, text, sweeping=False)
        parsed = OverridesParser.create().parse_override(word).value()
        value = text if word == f"{key}={literal(text)}" else parsed
        section[int(last) if isinstance(section, list) else last] = value
        named += targets({last: value}, key.removesuffix(last))
    return named


def refuse_unknown(keys: Iterable[str], known: list[str]) -> None:
    for key in keys:
        if key not in known:
            raise UserError(unknown_key(key, known))


def unknown_key(key: str, known: list[str]) -> str:
    moved = [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")]
    hint = f"Did you mean {' or '.join(moved)}?" if moved else nearest(key, dict.fromkeys(known))
    return f"There is no setting {key}. {_HABITS.get(key, hint)}"


def all_keys(config: Any, prefix: str = "") -> list[str]:
    if isinstance(config, list) and targets(config):
        config = dict(enumerate(config))
    if not isinstance(config, dict):
        return []
    return [
        name
        for key, value in config.items()
        for name in (f"{prefix}{key}", *all_keys(value, f"{prefix}{key}."))
    ]
