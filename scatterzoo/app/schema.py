"""The types of a run's settings. Their defaults and meanings are in ``configs/``."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from scatterzoo.core.settings import Count, Natural, NonNegative, PathOrName, UserPath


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
    max_steps: Natural | None
    max_epochs: Natural | None
    val_check_interval: Count | None
    gradient_clip_val: NonNegative | None
    accumulate_grad_batches: Count
    log_every_n_steps: Count
    deterministic: bool
    enable_progress_bar: bool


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
