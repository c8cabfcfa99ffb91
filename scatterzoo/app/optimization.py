"""Optimizers and learning-rate schedules, by name."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field
from torch.optim import Optimizer

from scatterzoo.core.errors import UserError, nearest
from scatterzoo.core.settings import Count, NonNegative, Positive, Share, check
from scatterzoo.core.task import Task

_Decay = Annotated[float, Field(ge=0, lt=1)]
_Groups = list[dict[str, Any]]


def _adamw(
    groups: _Groups,
    *,
    lr: NonNegative,
    betas: tuple[_Decay, _Decay],
    eps: Positive,
    weight_decay: NonNegative,
) -> Optimizer:
    return torch.optim.AdamW(groups, lr, betas, eps, weight_decay)


def _adam(
    groups: _Groups,
    *,
    lr: NonNegative,
    betas: tuple[_Decay, _Decay],
    eps: Positive,
    weight_decay: NonNegative,
) -> Optimizer:
    return torch.optim.Adam(groups, lr, betas, eps, weight_decay)


def _sgd(
    groups: _Groups, *, lr: NonNegative, momentum: _Decay, nesterov: bool, weight_decay: NonNegative
) -> Optimizer:
    return torch.optim.SGD(
        groups, lr, momentum, weight_decay=weight_decay, nesterov=nesterov and momentum > 0
    )


def _adagrad(
    groups: _Groups,
    *,
    lr: NonNegative,
    initial_accumulator_value: NonNegative,
    weight_decay: NonNegative,
) -> Optimizer:
    return torch.optim.Adagrad(groups, lr, 0, weight_decay, initial_accumulator_value)


def _cosine(step: int, steps: int, *, warmup: Share, floor: Share) -> float:
    rise = round(warmup * steps)
    if step < rise:
        return (step + 1) / rise
    return floor + (1 - floor) * (1 + math.cos(math.pi * (step - rise) / max(steps - rise, 1))) / 2


def _linear(step: int, steps: int, *, warmup: Share, hold: Share, floor: Share) -> float:
    rise, top = round(warmup * steps), round((warmup + hold) * steps)
    if step < rise:
        return (step + 1) / rise
    return 1 - (1 - floor) * max(step - top, 0) / max(steps - top, 1)


def _step(step: int, steps: int, *, every: Count, factor: Share) -> float:
    return factor ** (step // every)


def _constant(step: int, steps: int) -> float:
    return 1.0


_OPTIMIZERS = {"adamw": _adamw, "adam": _adam, "sgd": _sgd, "adagrad": _adagrad}
_SCHEDULES = {"cosine": _cosine, "linear": _linear, "step": _step, "constant": _constant}


def _choose(section: str, choices: Mapping[str, Any], config: Mapping[str, Any]) -> partial:
    settings = dict(config)
    if (name := settings.pop("name", None)) not in choices:
        raise UserError(f"There is no {section} called {name!r}. {nearest(name, choices)}")
    return partial(choices[name], **check(choices[name], settings, f"{section}."))


class Optimization:
    """Makes a task's optimizer and schedule. The rate is a function of the step alone."""

    def __init__(self, optimizer: Mapping[str, Any], scheduler: Mapping[str, Any]) -> None:
        self._optimizer = _choose("optimizer", _OPTIMIZERS, optimizer)
        self._schedule: Callable[[int, int], float] = _choose("scheduler", _SCHEDULES, scheduler)

    def __call__(self, task: Task, steps: range, state: dict | None, fused: bool) -> dict:
        """For ``configure_optimizers``: ready to take ``steps``, from a saved ``state`` if any."""
        groups = self._groups(task)
        if fused and self._optimizer.func in (_adam, _adamw):
            groups = [{**group, "fused": True} for group in groups]
        optimizer = self._optimizer(groups)
        if state is not None:
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda taken: self._schedule(steps.start + taken, steps.stop)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _groups(self, task: Task) -> _Groups:
        """Parameters by their rate, and by whether they decay: biases and scales do not."""
        rate, decay = (self._optimizer.keywords[key] for key in ("lr", "weight_decay"))
        members: dict[tuple[float, bool], list[torch.Tensor]] = {}
        for name, tensor in task.named_parameters():
            if tensor.requires_grad:
                members.setdefault((task.rate_scale(name), tensor.ndim > 1), []).append(tensor)
        return [
            {"params": tensors, "lr": rate * scale, "weight_decay": decay * decays}
            for (scale, decays), tensors in members.items()
        ]
