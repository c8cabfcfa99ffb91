"""From overrides to a plain dict, through Hydra, with its errors put in the user's terms."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy")
"""The trainer's settings that say where to run."""
_DEFAULT_MODEL = "copynet"
_PATHS = ("run_dir", "data_dir", "cache_dir", "init_from")
_KIND_KEYS = {"model": "kind", "data": "kind", "optimizer": "name", "scheduler": "name"}
_HABITS = {
    "ckpt_path": "Use resume=RUN_DIR to go on with a run, and weights= to evaluate or predict.",
    "device": "Use trainer=cpu, trainer=gpu or trainer=mps.",
    "trainer.check_val_every_n_epoch": "Use trainer.val_check_interval, which may span epochs.",
    "trainer.default_root_dir": "Use run_dir.",
    "trainer.fast_dev_run": "For a quick trial, use trainer.max_steps=1 test=false.",
    "trainer.gpus": "Use trainer.devices.",
    "trainer.limit_test_batches": "Use test=false, or give a smaller test set.",
    "trainer.limit_train_batches": "Use trainer.max_steps, or give a smaller training set.",
    "trainer.limit_val_batches": "Raise trainer.val_check_interval, or give a smaller val set.",
}
"""What to do instead, for settings that users of Lightning will try."""


def compose(request: Request) -> Config:
    """The whole config of a training run."""
    overrides = hydra_overrides(request)
    with hydra_session(overrides):
        composed = hydra.compose("config", overrides, return_hydra_config=True)
        with open_dict(composed):
            choices = composed.pop("hydra").runtime.choices
        return plain(composed, choices, overrides)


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
    added = {key for key in request.added() if key not in GROUPS and "/" not in key}
    added |= {key for key in pairs if key.startswith(("model.", "data."))}
    overrides = [
        "++" * (key in added and key not in _HABITS) + _override(key, value, request.multirun)
        for key, value in pairs.items()
    ]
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
        key = unknown[1]
        if key in known:  # The value is a dict, and the fault is in one of its keys.
            key = getattr(error.__cause__, "full_key", None) or key
        return _unknown(key, [*known, *GROUPS, "resume"])
    return str(error).split("\nConfig search path")[0].strip()


def refuse_unknown(keys: Iterable[str], known: list[str]) -> None:
    for key in keys:
        if key not in known:
            raise UserError(_unknown(key, known))


def _unknown(key: str, known: list[str]) -> str:
    moved = [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")]
    hint = f"Did you mean {' or '.join(moved)}?" if moved else nearest(key, dict.fromkeys(known))
    return f"There is no setting {key}. {_HABITS.get(key, hint)}"


def plain(config: DictConfig, choices: Mapping[str, str], overrides: Sequence[str]) -> Config:
    """``config`` as plain values, with interpolations resolved and the run named."""
    experiment = choices["experiment"]
    if "experiment" in config:
        raise UserError(f"The first line of {experiment}.yaml must be: # @package _global_")
    if experiment:
        _drop_leftovers(config, choices, overrides)
    config.name = config.name or experiment or choices["model"]
    if missing := sorted(OmegaConf.missing_keys(config)):
        needs = " and ".join(f"{key}=..." for key in missing)
        if experiment:
            raise UserError(f"This experiment needs {needs}")
        raise UserError(
            f"model={choices['model']} has no experiment of its own. Add experiment=NAME (see "
            f"`scatterzoo list`), or give {'' if choices['data'] else 'data=NAME and '}{needs}"
        )
    found: Any = OmegaConf.to_container(config, resolve=True)
    return with_defaults(found)


def with_defaults(config: Config) -> Config:
    from scatterzoo.core import kinds, settings, upgrade
    from scatterzoo.core.data import Data
    from scatterzoo.core.task import Task

    def under(usual: Any, given: Any) -> Any:
        if not (isinstance(usual, dict) and isinstance(given, dict)):
            return given
        return {**usual, **{key: under(usual.get(key), value) for key, value in given.items()}}

    config = {**config, "data": upgrade.data_config(config["data"])}
    for base in (Task, Data):
        if kind := config.get(base.section, {}).get("kind"):
            usual = {"kind": kind, **settings.defaults(kinds.resolve(base, kind))}
            usual = {k: v for k, v in usual.items() if k not in ("data_dir", "cache_dir")}
            config[base.section] = under(usual, config[base.section])
    return config


def _drop_leftovers(
    config: DictConfig, choices: Mapping[str, str], overrides: Sequence[str]
) -> None:
    """Forget what the experiment set for a part that the user has replaced by another kind.

    Hydra alone would hand the experiment's Adam ``betas`` to ``optimizer=sgd``.
    """
    typed = Request(list(overrides)).pairs()
    if not (replaced := [group for group in _KIND_KEYS if group in typed]):
        return
    search = [word for word in overrides if word.startswith("hydra.searchpath")]
    usual = hydra.compose("config", [f"experiment={choices['experiment']}", *search])
    fresh = hydra.compose("config", [*(f"{g}={choices[g]}" for g in replaced), *search])
    for group in replaced:
        if usual.get(group, {}).get(_KIND_KEYS[group]) != fresh[group].get(_KIND_KEYS[group]):
            for key in set(config[group]) - set(fresh[group]):
                if f"{group}.{key}" not in typed:
                    with open_dict(config):
                        del config[group][key]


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
        refuse_unknown([key], _flatten(config))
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
