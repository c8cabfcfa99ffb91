"""Optimizers and learning-rate schedules, by name or from any factory."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from scatterzoo.core.errors import UserError, nearest
from scatterzoo.core.settings import Count, NonNegative, Positive, Share, check

_Decay = Annotated[float, Field(ge=0, lt=1)]
_Groups = list[dict[str, Any]]


def _adam(
    cls: type[torch.optim.Adam],
    groups: _Groups,
    *,
    lr: NonNegative,
    betas: tuple[_Decay, _Decay],
    eps: Positive,
    weight_decay: NonNegative,
) -> Optimizer:
    return cls(groups, lr, betas, eps, weight_decay)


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


NAMED: dict[str, dict[str, Callable[..., Any]]] = {
    "optimizer": {
        "adamw": partial(_adam, torch.optim.AdamW),
        "adam": partial(_adam, torch.optim.Adam),
        "sgd": _sgd,
        "adagrad": _adagrad,
    },
    "scheduler": {"cosine": _cosine, "linear": _linear, "step": _step, "constant": _constant},
}
Choice = Mapping[str, Any] | partial
"""A ``name`` with its settings, or a factory."""


def _factory(section: str, choice: Choice) -> partial:
    if isinstance(choice, partial):
        return choice
    settings, choices = dict(choice), NAMED[section]
    if (name := settings.pop("name", None)) not in choices:
        raise UserError(f"There is no {section} called {name!r}. {nearest(name, choices)}")
    return partial(choices[name], **check(choices[name], settings, f"{section}."))


class _Schedule(LambdaLR):
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A run that was made longer takes its new rate at once."""
        super().load_state_dict(state_dict)
        for group, rate in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = rate * self.lr_lambdas[0](self.last_epoch)


class Optimization:
    """Makes the optimizer and the schedule for ``configure_optimizers``.

    Args:
        optimizer: A factory is called with the parameter groups.
        scheduler: A factory is called with the optimizer.
        interval: Whether a factory's scheduler steps with each ``step`` or each ``epoch``.
        monitor: The metric that a ``ReduceLROnPlateau`` is given after each validation.
    """

    def __init__(
        self,
        optimizer: Choice,
        scheduler: Choice,
        interval: str = "step",
        monitor: str | None = None,
    ) -> None:
        self.choices = {"optimizer": optimizer, "scheduler": scheduler}
        self.interval, self.monitor = interval, monitor
        self._optimizer = _factory("optimizer", optimizer)
        self._scheduler = _factory("scheduler", scheduler)

    def optimizer(self, groups: _Groups, *, fused: bool) -> Optimizer:
        if fused and self._optimizer.func is _adam:
            groups = [{**group, "fused": True} for group in groups]
        if self._optimizer.func is torch.optim.LBFGS:  # It takes one group.
            groups = [{"params": [tensor for group in groups for tensor in group["params"]]}]
        return scale_rates(self._optimizer(groups))

    def scheduler(self, optimizer: Optimizer, steps: int | None) -> dict[str, Any]:
        """Lightning's ``lr_scheduler`` config, for a run of ``steps``."""
        if not isinstance(self.choices["scheduler"], partial):
            if steps is None and self._scheduler.func in (_cosine, _linear):
                raise UserError(
                    "The learning rate's schedule needs the length of the run. Set max_steps or "
                    "max_epochs, or use scheduler=constant."
                )
            schedule = _Schedule(optimizer, lambda step: self._scheduler(step, steps))
            return {"scheduler": schedule, "interval": "step"}
        config = {"scheduler": self._scheduler(optimizer), "interval": self.interval}
        if isinstance(config["scheduler"], ReduceLROnPlateau):
            # See after_validation. Lightning would do so after the checkpoint, and by the epoch.
            return {**config, "monitor": self.monitor, "frequency": sys.maxsize}
        return config

    def after_validation(self, schedulers: Sequence[Any], metrics: Mapping[str, float]) -> None:
        for config in schedulers:
            if config.reduce_on_plateau and config.frequency == sys.maxsize:
                config.scheduler.step(metrics[config.monitor])


def scale_rates(optimizer: Optimizer) -> Optimizer:
    """Apply each group's ``lr_multiplier``."""
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * group.pop("lr_multiplier", 1.0)
    return optimizer
