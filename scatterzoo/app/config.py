"""From overrides to a plain dict, through Hydra, with its errors put in the user's terms."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from scatterzoo.app.completion import KIND_KEYS, Config, complete, replace_by_targets, settings_of
from scatterzoo.app.request import GROUPS, Request
from scatterzoo.core import renamed
from scatterzoo.core.errors import UserError, nearest
from scatterzoo.core.kinds import targets

PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy")
"""The trainer's settings that say where to run."""
_DEFAULT_MODEL = "copynet"
_PATHS = ("run_dir", "data_dir", "cache_dir", "init_from", "hydra.run.dir")
_HABITS = {
    "ckpt_path": "Use resume=RUN_DIR to go on with a run, and weights= to evaluate or predict.",
    "device": "Use trainer=cpu, trainer=gpu or trainer=mps.",
}
"""What to do instead, for settings that users of Lightning will try."""


def compose(
    request: Request, new_folder: Callable[[str], Path] | None = None, given: Collection[str] = ()
) -> Config:
    """The whole config of a training run.

    Args:
        new_folder: Makes the folder of a run that names none. ``HydraConfig`` then stays set.
        given: The splits that are in memory, and need no file.
    """
    overrides = hydra_overrides(request)
    with _composed(overrides, stay=new_folder is not None) as composed:
        return plain(composed, overrides, request.added(), new_folder, given)


@contextmanager
def _composed(overrides: list[str], stay: bool = False) -> Iterator[DictConfig]:
    """As in a Hydra job, ``${hydra:...}`` can be resolved inside this block."""
    with hydra_session(overrides):
        composed = hydra.compose("config", overrides, return_hydra_config=True)
        before = HydraConfig.instance().cfg
        HydraConfig.instance().set_config(composed)
        with open_dict(composed):
            del composed["hydra"]
        try:
            yield composed
        finally:
            if not stay:
                HydraConfig.instance().cfg = before


def hydra_overrides(request: Request) -> list[str]:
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
    return [*overrides, *_search_path(request)]


def _search_path(request: Request) -> list[str]:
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


@contextmanager
def hydra_session(overrides: list[str]) -> Iterator[Any]:
    """Our configs as Hydra's, for a while: the caller may be a Hydra application too."""
    shared = GlobalHydra.instance()
    before, shared.hydra = shared.hydra, None
    try:
        with hydra.initialize_config_module("scatterzoo.configs", "train", version_base="1.3"):
            try:
                yield GlobalHydra.instance().hydra
            except (HydraException, OmegaConfBaseException, YAMLError) as error:
                raise UserError(_explain(error, overrides)) from None
    finally:
        GlobalHydra.instance().hydra = before


def _explain(error: Exception, overrides: list[str]) -> str:
    if unknown := re.match(r"Could not override '(?!.*No match)([^']+)'", str(error), re.DOTALL):
        groups = [o.split(",")[0] for o in overrides if o.partition("=")[0] in GROUPS]
        groups += [o for o in overrides if o.startswith("hydra.searchpath")]
        known = _flatten(complete(_raw(hydra.compose("config", groups))))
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


def plain(
    config: DictConfig,
    overrides: Sequence[str],
    added: Collection[str],
    new_folder: Callable[[str], Path] | None = None,
    given: Collection[str] = (),
) -> Config:
    """``config`` completed, with the run named and placed, and its interpolations resolved."""
    runtime, typed = HydraConfig.get().runtime, Request(list(overrides)).pairs()
    experiment, model = runtime.choices["experiment"], runtime.choices["model"]
    if "experiment" in config:
        raise UserError(f"The first line of {experiment}.yaml must be: # @package _global_")
    raw = _raw(config)
    if experiment:
        _drop_leftovers(raw, runtime.choices, overrides)
    replace_by_targets(raw, typed)
    if "trainer.val_check_interval" not in typed and raw["trainer"].get("check_val_every_n_epoch"):
        raw["trainer"]["val_check_interval"] = None
    raw = complete(raw, typed)
    for key in set(typed) - set(added) - set(renamed.keys(raw)):
        section, _, setting = key.partition(".")
        if section in ("model", "data") and setting and not targets(raw.get(section)):
            _refuse_unless_taken(raw[section], section, setting)
    raw["data"] |= {split: None for split in given if raw["data"].get(split) == "???"}
    if "kind" in raw.get("model", {}) and not raw["data"]:
        raise UserError(
            f"model={model} has no experiment of its own. Add experiment=NAME (see `scatterzoo "
            "list`), or give data=NAME."
        )
    own = str(raw.get("model", {}).get("_target_", "run")).rpartition(".")[2]
    raw["name"] = raw["name"] or experiment or model or own
    with open_dict(config):
        config.clear()
        config.update(raw)
    _place(config, new_folder)
    if missing := sorted(OmegaConf.missing_keys(config)):
        raise UserError(f"This run needs {' and '.join(f'{key}=...' for key in missing)}")
    resolved: Any = OmegaConf.to_container(config, resolve=True)
    helpers = set(re.findall(r"\$\{(\w+)", str(raw))) - set(usual_config())
    return {key: value for key, value in resolved.items() if key not in helpers - set(GROUPS)}


def _refuse_unless_taken(part: Config, section: str, setting: str) -> None:
    if "kind" in part:
        taken = settings_of(section, part["kind"])
        refuse_unknown(
            [f"{section}.{setting.partition('.')[0]}"], [f"{section}.{n}" for n in taken]
        )


def _place(config: DictConfig, new_folder: Callable[[str], Path] | None) -> None:
    """Make ``run_dir`` and Hydra's output folder the same."""
    hydra_config: Any = HydraConfig.get()
    if "output_dir" in hydra_config.runtime:  # A sweep's job has been given one.
        chosen = hydra_config.runtime.output_dir
    else:
        chosen = config.run_dir or hydra_config.run.dir or (new_folder and new_folder(config.name))
    folder = escape(str(Path(str(chosen or "")).expanduser().absolute()))
    config.run_dir = folder if chosen else None
    with read_write(hydra_config):
        hydra_config.run.dir = hydra_config.runtime.output_dir = folder


def _raw(config: Any) -> Config:
    return OmegaConf.to_container(config)  # type: ignore[return-value]


@functools.cache
def usual_config() -> Config:
    """The settings of every run, with their defaults."""
    with hydra_session([]):
        return _raw(hydra.compose("config"))


def _drop_leftovers(config: Config, choices: Mapping[str, str], overrides: Sequence[str]) -> None:
    """Forget what the experiment set for a part that the user has replaced by another kind.

    Hydra alone would hand the experiment's Adam ``betas`` to ``optimizer=sgd``.
    """
    typed = Request(list(overrides)).pairs()
    if not (replaced := [group for group in KIND_KEYS if group in typed]):
        return
    search = [word for word in overrides if word.startswith("hydra.searchpath")]
    usual = _raw(hydra.compose("config", [f"experiment={choices['experiment']}", *search]))
    fresh = _raw(hydra.compose("config", [*(f"{g}={choices[g]}" for g in replaced), *search]))
    for group in replaced:
        before, now = (
            [c.get(group, {}).get(key) for key in (KIND_KEYS[group], "_target_")]
            for c in (usual, fresh)
        )
        if before != now:
            kept = {*fresh[group], *settings_of(group, fresh[group].get("kind"))}
            kept |= {key.split(".")[1] for key in typed if key.startswith(f"{group}.")}
            config[group] = {k: v for k, v in renamed.config(config)[group].items() if k in kept}


def compose_groups(request: Request, rest: Config | None = None) -> Config:
    """What the request's groups give, beside the ``rest`` of a run. ``???`` stays as it is."""
    for group, name in request.pairs().items():
        for item in name.strip("[]").split(","):
            choose(request, group, item.strip())
    overrides = [*request.words, *_search_path(request)]
    with _composed(overrides) as composed, open_dict(composed):
        composed.update(complete(_raw(composed)) | escape(rest or {}))
        _place(composed, None)
        return OmegaConf.to_container(composed, resolve=True)  # type: ignore[return-value]


def group_config(request: Request, group: str, name: str, part: str | None = None) -> Config:
    """The section ``part`` or ``group`` that ``group=name`` gives."""
    return compose_groups(Request([f"{group}={name}"], request.config_dirs))[part or group]


def apply(config: Config, pairs: Mapping[str, str], extend: Collection[str] = ()) -> dict[str, str]:
    """Change ``config`` by overrides, without Hydra's composition and without interpolation.

    This is for configs that come from files, which must not be able to call a resolver. The
    sections ``extend`` take new keys. Returns the targets that the overrides name.
    """
    named: dict[str, str] = {}
    for key, text in pairs.items():
        key = renamed.keys(config).get(key, key)
        *parents, last = key.removeprefix("~").split(".")
        if not parents or parents[0] not in extend:
            refuse_unknown([key.removeprefix("~")], _flatten(config))
        section: Any = config
        for parent in parents:
            section = (
                section[int(parent)]
                if isinstance(section, list)
                else section.setdefault(parent, {})
            )
        if key.startswith("~"):
            section.pop(last, None)
            continue
        word = _override(key, text, sweeping=False)
        parsed = OverridesParser.create().parse_override(word).value()
        value = text if word == f"{key}={literal(text)}" else parsed
        section[int(last) if isinstance(section, list) else last] = value
        named |= targets({last: value}, key.removesuffix(last))
    return named


def _flatten(config: Any, prefix: str = "") -> list[str]:
    if isinstance(config, list) and targets(config):
        config = dict(enumerate(config))
    if not isinstance(config, dict):
        return []
    return [
        name
        for key, value in config.items()
        for name in (f"{prefix}{key}", *_flatten(value, f"{prefix}{key}."))
    ]
