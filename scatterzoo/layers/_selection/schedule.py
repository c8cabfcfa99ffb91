"""Lowering the temperature as training goes on."""

from math import inf


def temperature_at(step: int, *, start: float, end: float, steps: int) -> float:
    """Go geometrically from ``start`` to ``end`` over ``steps`` steps, then stay at ``end``.

    It depends on the step alone, so a resumed run goes on where it stopped.

    >>> [temperature_at(step, start=4.0, end=1.0, steps=100) for step in (0, 50, 100, 900)]
    [4.0, 2.0, 1.0, 1.0]
    """
    for name, value in (("start", start), ("end", end)):
        if not 0 < value < inf:
            raise ValueError(f"{name} must be a positive, finite temperature, got {value!r}.")
    for name, value in (("step", step), ("steps", steps)):
        if not value >= 0:
            raise ValueError(f"{name} must be 0 or more, got {value!r}.")
    return float(end) if step >= steps else start * (end / start) ** (step / steps)
