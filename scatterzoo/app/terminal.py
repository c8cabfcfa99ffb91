"""What the user sees: messages and warnings on standard error, results on standard output."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from scatterzoo.core.streams import standard_output

_CHATTY = {
    logging.WARNING: (
        *("pytorch_lightning.accelerators", "pytorch_lightning.trainer"),
        *("pytorch_lightning.utilities", "lightning_fabric.utilities"),
    ),
    logging.CRITICAL: ("hydra.utils", "sacrebleu"),
}
"""The least level that is shown of libraries' loggers. A user's own are left alone."""


class Stopped(BaseException):
    """A run was told to stop. Not an ``Exception``, after which a sweep would go on."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def complain(message: str) -> None:
    if message:
        with suppress(OSError):  # That nobody listens any more must not cost the work.
            print(message, file=sys.stderr, flush=True)


def leave_closed_terminal() -> None:
    """After a hang-up every write to the terminal fails, the progress bar's too."""
    for stream in (1, 2):
        try:
            os.write(stream, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def describe(error: Exception) -> str:
    """An error as the user should read it, with its notes."""
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return "\n".join([f"error: {text}", *getattr(error, "__notes__", ())])


def say(message: str) -> None:
    """Print a message once, however many processes are running."""
    if is_first_process():
        complain(message)


def is_first_process() -> bool:
    """Whether this is global rank zero, going by what each launcher puts in the environment."""
    rank = "RANK" if "RANK" in os.environ else "SLURM_PROCID"  # torchrun may run under srun.
    return all(os.environ.get(key, "0") == "0" for key in (rank, "LOCAL_RANK", "NODE_RANK"))


@contextmanager
def tidy_warnings() -> Iterator[None]:
    """Show warnings as one plain message each, and drop libraries' advice about their own use."""
    if os.environ.get("SCATTERZOO_DEBUG"):
        yield
        return

    def show(message: Any, category: type[Warning], filename: str, *_: Any) -> None:
        if not issubclass(category, (DeprecationWarning, FutureWarning)) and not any(
            library in filename for library in ("pytorch_lightning", "lightning_fabric")
        ):
            say(f"warning: {message}")

    with ExitStack() as stack, warnings.catch_warnings():
        for level, names in _CHATTY.items():
            for logger in map(logging.getLogger, names):
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(level)
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def metric_rows(metrics: Mapping[str, float]) -> list[tuple[str, str, str]]:
    """Each metric's name, value and 95% interval, as text.

    Examples that all agree give no interval: resampling them shows no spread, however few they are.
    """
    rows = []
    for key, value in metrics.items():
        if not key.startswith("ci95/"):
            low, high = metrics.get(f"ci95/{key}/low"), metrics.get(f"ci95/{key}/high")
            rows.append((key, number(value), f"{number(low)} to {number(high)}" * (low != high)))
    return rows


def number(value: float | None) -> str:
    if value is None:
        return "nan"
    return f"{value:.0f}" if abs(value) >= 1000 and abs(value) < 1e9 else f"{value:.4g}"


def print_metrics(metrics: Mapping[str, float]) -> None:
    if not is_first_process():
        return
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = Column("Metric", overflow="fold"), Column("Value", justify="right"), "95% interval"
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in metric_rows(metrics):
        table.add_row(*row)
    Console(file=standard_output(), markup=False, highlight=False).print(table)
