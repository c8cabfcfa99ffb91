"""``scatterzoo predict``: run saved weights on a user's file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from scatterzoo.app import building, hardware
from scatterzoo.app.folder import check_writable
from scatterzoo.app.overrides import all_keys, apply, refuse_unknown
from scatterzoo.app.request import Request
from scatterzoo.core import places, weights
from scatterzoo.core.errors import UserError
from scatterzoo.core.memory import explaining_memory
from scatterzoo.core.settings import Count, check, names

_COMMON = ("weights", "input", "output", "device", "threads", "data_dir", "cache_dir")


@dataclass(frozen=True)
class _Machine:
    threads: Count | None


def command(request: Request) -> None:
    source, input, output = (request.take(key) for key in ("weights", "input", "output"))
    if not source or not input:
        raise UserError(
            "predict needs weights=RUN_DIR|FILE|NAME and input=PATH (- for standard input). "
            "`scatterzoo list` shows the shipped weights."
        )
    input, output = str(Path(input).expanduser()), output and str(Path(output).expanduser())
    if input != "-" and not Path(input).exists():
        raise UserError(f"input={input} does not exist.")
    if output and output != "-":
        check_writable(Path(output, "file") if Path(output).is_dir() else Path(output), "output")
    device = _device(request.take("device"))
    threads = check(_Machine, {"threads": _value(request.take("threads") or "null")})["threads"]
    folders = request.take("data_dir"), request.take("cache_dir")

    saved = weights.read(source)
    pairs = request.pairs()
    changes = {key: value for key, value in pairs.items() if key.startswith("model.")}
    saved.settings = building.saved_settings(saved)
    apply({"model": saved.settings}, changes)
    task = saved.build()
    # The readers' messages name their settings as training does.
    spellings = {f"data.{name}": name for name in names(task.predict_file)}
    typed = {spellings.get(k, k): _value(value) for k, value in pairs.items() if k not in changes}
    known = [*names(task.predict_file), *_COMMON, *all_keys(saved.settings, "model.")]
    refuse_unknown(typed, known)
    options = check(task.predict_file, typed)
    with (
        places.using(*folders),
        hardware.threads(threads),
        explaining_memory(options | {"model": saved.settings}, "prediction"),
    ):
        task.to(device).predict_file(input, None if output == "-" else output, **options)


def _value(text: str) -> Any:
    """Options stay text for their annotations to convert, but for null and lists."""
    if text.startswith("[") and text.endswith("]") and not Path(text).exists():
        return [item.strip() for item in text[1:-1].split(",") if item.strip()]
    return None if text == "null" else text


def _device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError):
        raise UserError(f"PyTorch finds no device {name!r} here. Use device=cpu.") from None
