"""The synthetic task of Gu et al. 2016: rules such as ``a b x c y d -> e x f``."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from scatterzoo.core.data import Split, derive_seed
from scatterzoo.core.settings import Count
from scatterzoo.data.text.pairs import Pair, Pairs

# The variables on the left and on the right of each type of rule.
RULE_TYPES = {
    "x_to_nothing": ("x", ""),
    "x_to_x": ("x", "x"),
    "x_to_xx": ("x", "xx"),
    "xy_to_x": ("xy", "x"),
    "xy_to_xy": ("xy", "xy"),
}


class Rules(Pairs):
    """Half of each rule's instances train and half test. A twentieth as many more validate.

    Args:
        rules: How many rules there are.
        instances: Of each rule.
        symbols: The size of the alphabet.
        max_rule: Each side of a rule has 5 to this many symbols, besides x and y.
        max_fill: x and y each stand for 1 to this many symbols.
    """

    kind = "rules"

    def __init__(
        self,
        *,
        rules: Count = 200,
        instances: Annotated[int, Field(ge=2)] = 200,
        symbols: Count = 1000,
        max_rule: Annotated[int, Field(ge=5)] = 20,
        max_fill: Count = 15,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.rules, self.symbols = rules, symbols
        self.max_rule, self.max_fill = max_rule, max_fill
        half = instances // 2
        self.instances = {"train": instances - half, "test": half, "val": math.ceil(half / 20)}

    def _pairs(self, split: Split) -> Iterator[Pair]:
        for number in range(self.rules):
            kind = list(RULE_TYPES)[number % len(RULE_TYPES)]
            rng = random.Random(derive_seed(self.seed, "rule", number))
            sides = [self._side(variables, rng) for variables in RULE_TYPES[kind]]
            rng = random.Random(derive_seed(self.seed, split, number))
            for _ in range(self.instances[split]):
                fill = {name: " ".join(self._draw(1, self.max_fill, rng)) for name in "xy"}
                source, target = (" ".join(fill.get(s, s) for s in side) for side in sides)
                yield Pair(source, [target], group=kind)

    def _side(self, variables: str, rng: random.Random) -> list[str]:
        """5 to `max_rule` symbols, with the variables among them in order."""
        side = self._draw(5, self.max_rule, rng)
        # One variable a gap: were x and y adjacent, no source would show where x ends.
        gaps = sorted(rng.sample(range(len(side) + 1), len(variables)))
        for gap, variable in reversed(list(zip(gaps, variables, strict=True))):
            side.insert(gap, variable)
        return side

    def _draw(self, fewest: int, most: int, rng: random.Random) -> list[str]:
        return [str(s) for s in rng.choices(range(self.symbols), k=rng.randint(fewest, most))]
