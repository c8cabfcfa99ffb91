"""Generated sequences in which a few frames decide the label."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from scatterzoo.core.data import Data, Split, seeded
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, NonNegative


class PlantedBatch(NamedTuple):
    features: Tensor  # [B, T, D]
    labels: Tensor  # [B]
    planted: Tensor  # [B, T], True at the frames that decide the label; for scoring only


class PlantedData(Data):
    """Each frame shows one class in one scene, as the sum of their two directions and noise.

    Frames of the first scene show the sequence's label, and all others a random class. Every frame
    has length 1 and the planted ones lie anywhere, so neither norm nor position gives them away.
    """

    kind = "planted"

    def __init__(
        self,
        *,
        length: Count,
        planted: Count,
        classes: Count,
        scenes: Count,
        feature_size: Count,
        noise: NonNegative,
        train_size: Count,
        val_size: Count,
        test_size: Count,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        if planted > length or scenes < 2 or classes + scenes > feature_size:
            raise UserError(
                "The planted data needs data.planted <= data.length, data.scenes >= 2 and "
                "data.classes + data.scenes <= data.feature_size."
            )
        self.length, self.planted, self.classes, self.scenes = length, planted, classes, scenes
        self.feature_size, self.noise = feature_size, noise
        self.sizes = {"train": train_size, "val": val_size, "test": test_size}

    @cached_property
    def _directions(self) -> Tensor:
        """Orthonormal rows: one for each class, then one for each scene."""
        square = torch.randn(2 * [self.feature_size], generator=seeded(self.seed, "directions"))
        return torch.linalg.qr(square).Q.contiguous()

    def size(self, split: Split) -> int:
        return self.sizes[split]

    def batch(self, split: Split, ids: list[int], generator: torch.Generator) -> PlantedBatch:
        if split == "train":
            return self._draw(len(ids), generator)
        examples = [self._draw(1, seeded(self.seed, split, i)) for i in ids]
        return PlantedBatch(*map(torch.cat, zip(*examples, strict=True)))

    def learn_facts(self) -> dict[str, Any]:
        return {"feature_size": self.feature_size, "classes": self.classes}

    def _draw(self, count: int, generator: torch.Generator) -> PlantedBatch:
        shape = count, self.length
        labels = torch.randint(self.classes, (count,), generator=generator)
        places = torch.rand(shape, generator=generator).topk(self.planted).indices
        planted = torch.zeros(shape, dtype=torch.bool).scatter_(1, places, True)
        shown = torch.randint(self.classes, shape, generator=generator)
        scene = torch.randint(1, self.scenes, shape, generator=generator)
        features = torch.randn(*shape, self.feature_size, generator=generator).mul_(self.noise)
        features += F.embedding(torch.where(planted, labels[:, None], shown), self._directions)
        features += F.embedding(self.classes + scene * ~planted, self._directions)
        return PlantedBatch(F.normalize(features, dim=-1), labels, planted)
