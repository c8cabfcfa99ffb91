"""A fifth model, kept outside the package: the price of a basket of any number of items."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from scatterzoo.core.data import Data, Split, seeded
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, Share
from scatterzoo.core.tables import write_table
from scatterzoo.core.task import Result, Task, mean_of
from scatterzoo.core.text import read_lines
from scatterzoo.layers import scatter


class Baskets(Data):
    """Random baskets of one to five items. Each kind of item has a hidden price."""

    kind = "baskets"

    def __init__(self, *, kinds: Count, examples: Count, **common: Any) -> None:
        super().__init__(**common)
        self.examples = examples
        self.prices = torch.rand(kinds, generator=seeded(self.seed, "prices"))

    def learn_facts(self) -> dict[str, Any]:
        return {"kinds": len(self.prices)}

    def size(self, split: Split) -> int:
        return self.examples

    def batch(self, split: Split, ids: list[int], generator: torch.Generator) -> dict[str, Tensor]:
        basket = torch.repeat_interleave(torch.randint(1, 6, (len(ids),), generator=generator))
        items = torch.randint(len(self.prices), basket.shape, generator=generator)
        return {"items": items, "basket": basket, "price": scatter(self.prices[items], basket)}


class BasketPricer(Task):
    """Embeds the items, sums them by basket, and reads the price off the sum."""

    kind = "basket_pricer"
    architecture = ("width",)

    def __init__(self, *, width: Count, dropout: Share, kinds: Count) -> None:
        super().__init__()
        self.embedding = nn.Embedding(kinds, width)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, 1))

    def forward(self, items: Tensor, basket: Tensor, baskets: int) -> Tensor:
        return self.head(scatter(self.embedding(items), basket, dim_size=baskets)).squeeze(1)

    def _errors(self, batch: dict[str, Tensor]) -> Tensor:
        return self(batch["items"], batch["basket"], len(batch["price"])) - batch["price"]

    def loss(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": self._errors(batch).square().mean()}

    def assess(self, batch: dict[str, Tensor], *, final: bool) -> list[Result]:
        return [{"mae": error} for error in self._errors(batch).abs().tolist()]

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        return mean_of(results, "mae")

    def predict(self, inputs: Sequence[Sequence[int]]) -> list[float]:
        items = torch.tensor([item for basket in inputs for item in basket], dtype=torch.long)
        basket = torch.repeat_interleave(torch.tensor([len(basket) for basket in inputs]))
        with self.evaluating():
            return self(items.to(self.device), basket.to(self.device), len(inputs)).tolist()

    def predict_file(self, input: str, output: str | None) -> None:
        try:
            baskets = [[int(word) for word in line.split()] for line in read_lines(input)]
        except ValueError as error:
            raise UserError(f"Each line of {input} must hold item numbers: {error}") from None
        write_table(output, ["price"], ([price] for price in self.predict(baskets)))
