"""The types of a run's settings. Their defaults and meanings are in ``configs/``."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from scatterzoo.core.settings import Count, Natural, NonNegative, PathOrName, UserPath


def seconds(duration: str) -> int:
    """The length of ``HH:MM:SS`` or ``DD:HH:MM:SS``."""
    if not (parts := re.fullmatch(r"(?:(\d+):)?(\d+):(\d+):(\d+)", duration)):
        raise ValueError("write it as HH:MM:SS or DD:HH:MM:SS, and in quotes in a YAML file")
    days, hours, minutes, rest = map(int, parts.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest


def _duration(text: str) -> str:
    seconds(text)
    return text


def _interval(value: float) -> float:
    if value <= 0 or (value > 1 and value % 1):
        raise ValueError("give a number of steps, or a share of an epoch up to 1.0")
    return int(value) if value > 1 else value


_Limit = Annotated[Natural | None, BeforeValidator(lambda value: None if value == -1 else value)]
"""In Lightning, -1 means no limit."""


@dataclass(frozen=True)
class Monitor:
    metric: str
    mode: Literal["min", "max"]
    patience: Count | None


@dataclass(frozen=True)
class Trainer:
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"]
    devices: int | list[int] | Literal["auto"]
    num_nodes: Count
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true"]
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed", 32, 16, "bf16"]
    max_steps: _Limit
    max_epochs: _Limit
    val_check_interval: Annotated[int | float, AfterValidator(_interval)] | None
    gradient_clip_val: NonNegative | None
    accumulate_grad_batches: Count
    log_every_n_steps: Count
    deterministic: bool
    enable_progress_bar: bool
    max_time: Annotated[str, AfterValidator(_duration)] | None = None  # Older runs lack the key.


@dataclass(frozen=True)
class Logger:
    name: Literal["tensorboard", "csv", "none"]


@dataclass(frozen=True)
class Run:
    name: str
    seed: Natural
    run_dir: UserPath | None
    data_dir: UserPath | None
    cache_dir: UserPath | None
    test: bool
    init_from: PathOrName | None
    freeze: str | list[str] | None
    monitor: Monitor
    average: Annotated[float, Field(ge=0, lt=1)]
    check_gradients: bool
    checkpoint_seconds: NonNegative
    compile: bool
    threads: Count | None
    workers: Natural
    model: dict[str, Any]
    data: dict[str, Any]
    optimizer: dict[str, Any]
    scheduler: dict[str, Any]
    trainer: Trainer
    logger: Logger
