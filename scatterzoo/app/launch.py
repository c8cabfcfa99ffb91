"""``scatterzoo train``: a new run, a resumed one, or a sweep."""

from pathlib import Path

import yaml

from scatterzoo.app import config
from scatterzoo.app.folder import RunFolder, is_path
from scatterzoo.app.request import Request
from scatterzoo.core.errors import UserError

_FREE_ON_RESUME = (
    "trainer",
    "logger",
    "monitor.patience",
    "data_dir",
    "cache_dir",
    "test",
    "checkpoint_seconds",
    "compile",
    "threads",
    "workers",
)


def command(request: Request) -> None:
    resume = request.take("resume")
    if request.multirun:
        if resume or request.show_config:
            raise UserError("--multirun goes with neither resume= nor --cfg. Give it one run.")
        from scatterzoo.app.sweep import sweep

        sweep(request)
        return
    settings = _resumed(resume, request) if resume else config.compose(request)
    if request.show_config:
        print(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), end="")
        return
    from scatterzoo.app.building import inherit_architecture
    from scatterzoo.app.training import train

    if not resume:
        inherit_architecture(settings, request.pairs())
    train(settings, resume=bool(resume))


def _resumed(run_dir: str, request: Request) -> config.Config:
    path = Path(run_dir).expanduser().absolute()
    folder = RunFolder(path.parents[1] if path.suffix == ".ckpt" and path.is_file() else path)
    settings = {**folder.read_config(), "run_dir": str(folder.path)}
    pairs = request.pairs()
    files = [f"data.{key}" for key, value in settings["data"].items() if is_path(value)]
    changeable = [*_FREE_ON_RESUME, *files]  # The files may have moved.
    for key in pairs:
        if not any(key == free or key.startswith(f"{free}.") for free in changeable):
            raise UserError(
                f"{key} cannot change on resuming; {', '.join(changeable)} can. To train these "
                "weights with other settings, start a new run with init_from."
            )
    settings["trainer"].setdefault("max_time", None)  # Older runs lack the key.
    if "logger" in pairs:
        settings["logger"] = config.group_config(request, "logger", pairs.pop("logger"))
    if "trainer" in pairs:  # Only where to run: the recipe's length and clipping stay.
        chosen = config.group_config(request, "trainer", pairs.pop("trainer"))
        for key in config.PLACEMENT:
            settings["trainer"][key] = chosen[key]
    config.apply(settings, pairs)
    return settings
