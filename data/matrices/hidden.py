"""Generated matrices whose entries come from a hidden function of each pair's features."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from scatterzoo.core.data import Data, Split, seeded
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, Natural, Share
from scatterzoo.data.matrices.layout import Columns, Layout
from scatterzoo.data.matrices.ragged import Matrices

_LAYOUT = Layout(("x", "y", "z"), ("u",))


class HiddenFunction(Data):
    """Fresh random matrices at every step, all seen through one fixed ``d``.

    With features uniform in [-1, 1], ``w_ij = 2 y sin(3x) + cos(4z) + x/2 + u_i u_j`` and
    ``w_ii = 3 u_i^2 - 1``. A matrix of size ``n`` uses the first ``n`` numbers of ``d``.

    Args:
        sizes: The fewest and the most nodes.
        density: The share of pairs that are listed.
        directions: Random ``d`` for each training matrix, besides the fixed one.
        examples: The matrices for validation, and for the test.
    """

    kind = "hidden_pairs"

    def __init__(
        self,
        *,
        sizes: tuple[Count, Count] = (4, 12),
        density: Annotated[Share, Field(gt=0)] = 1.0,
        directions: Natural = 0,
        examples: Count = 500,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.smallest, self.largest = sorted(sizes)
        if self.largest < 2:
            raise UserError("data.sizes must allow two nodes or more, or there are no pairs.")
        self.density, self.directions, self.examples = density, directions, examples

    def size(self, split: Split) -> int:
        return self.examples * (10 if split == "train" else 1)

    def batch(self, split: Split, ids: list[int], generator: torch.Generator) -> Matrices:
        if split == "train":
            return self._draw(len(ids), generator).with_random_d(self.directions, generator)
        return self._held_out[split].take(ids)

    def learn_metadata(self) -> dict[str, Any]:
        return _LAYOUT.metadata(Columns(), has_diagonal=True)

    def use_metadata(self, metadata: dict[str, Any]) -> None:
        if metadata != self.learn_metadata():
            raise UserError("This model was not trained on data=hidden_pairs. Choose its own data.")

    @cached_property
    def _d(self) -> Tensor:
        return torch.randn(self.largest, generator=seeded(self.seed, "d"))

    @cached_property
    def _held_out(self) -> dict[str, Matrices]:
        return {s: self._draw(self.examples, seeded(self.seed, s)) for s in ("val", "test")}

    def _draw(self, count: int, generator: torch.Generator) -> Matrices:
        sizes = torch.randint(self.smallest, self.largest + 1, (count,), generator=generator)
        starts = sizes.cumsum(0) - sizes
        # A lower triangle, row by row, begins with the triangle of every smaller size.
        triangle = torch.tril_indices(self.largest, self.largest, -1).T
        kept = torch.arange(len(triangle)) < (sizes * (sizes - 1) // 2)[:, None]
        if self.density < 1:
            kept &= torch.rand(kept.shape, generator=generator) < self.density
        owner, position = kept.nonzero().T
        pairs = triangle[position] + starts[owner, None]
        u = torch.rand(int(sizes.sum()), generator=generator) * 2 - 1
        features = torch.rand(len(pairs), 3, generator=generator) * 2 - 1
        x, y, z = features.T
        d = self._d[torch.arange(len(u)) - starts.repeat_interleave(sizes)][None]
        names = np.arange(count).astype(str)
        unlabelled = Matrices(names, sizes, kept.sum(1), u[:, None], pairs, features, d)
        entries = 2 * y * torch.sin(3 * x) + torch.cos(4 * z) + x / 2 + u[pairs].prod(1)
        return replace(unlabelled, diagonal=3 * u**2 - 1, entries=entries).with_d(d)
