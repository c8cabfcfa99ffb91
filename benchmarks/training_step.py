"""How much of a training step goes to data and the framework, and not to the model.

    python -m benchmarks.training_step [EXPERIMENT ...] [--steps N]

A real run is timed from one step's start to the next one's. Within each step, the model's own work
is timed too: the loss, its backward pass, the clipping and the optimizer's update.
"""

import argparse
import contextlib
import functools
import importlib
import io
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import scatterzoo
from scatterzoo.app import main as command
from scatterzoo.callbacks import StopOnNonFinite
from scatterzoo.core.batches import _Batches
from scatterzoo.core.task import Task

EXPERIMENTS = [
    "copynet_inflection",
    "pointer_e2e",
    "stn_mnist",
    "symmetric_qm7",
    "symmetric_portfolio",
    "keyframes_planted",
    "keyframes_unsupervised",
]
WARM_UP = 10


class _Done(Exception):
    pass


def measure(experiment: str, steps: int) -> Counter[str]:
    """CPU seconds a step, on one thread: ``all``, ``data`` and ``model``."""
    spent: Counter[str] = Counter()

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            start = time.process_time()
            result = function(*arguments, **options)
            spent[part] += (time.process_time() - start) / steps
            return result

        return wrapper

    def after_backward(_: Any, trainer: Any, task: Task) -> None:
        if task.global_step == WARM_UP:
            spent.clear()
            spent["all"] = -time.process_time() / steps
        elif task.global_step == WARM_UP + steps:
            spent["all"] += time.process_time() / steps
            raise _Done

    watched = [
        ("data", _Batches, "__getitem__"),
        ("model", type(scatterzoo.build(f"experiment={experiment}")[0]), "loss"),
        ("model", torch.Tensor, "backward"),
        ("model", Task, "configure_gradient_clipping"),
        ("model", importlib.import_module("torch.optim.adam"), "adam"),
    ]
    with contextlib.ExitStack() as stack:
        for part, owner, name in watched:
            stack.enter_context(mock.patch.object(owner, name, timed(part, getattr(owner, name))))
        stack.enter_context(mock.patch.object(StopOnNonFinite, "on_after_backward", after_backward))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.enter_context(contextlib.suppress(_Done))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        words = ["test=false", "threads=1", "trainer.val_check_interval=1000000"]
        words += [f"experiment={experiment}", "trainer=cpu", f"run_dir={folder}"]
        command(["train", *words])
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experiments", nargs="*", default=EXPERIMENTS)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    print(
        "| Experiment | Step, ms | Data | Framework | Together |\n| --- | --: | --: | --: | --: |"
    )
    for experiment in arguments.experiments:
        spent = measure(experiment, arguments.steps)
        data, both = spent["data"] / spent["all"], 1 - spent["model"] / spent["all"]
        shares = f"{data:.1%} | {both - data:.1%} | {both:.1%}"
        print(f"| `{experiment}` | {spent['all'] * 1e3:.1f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
