"""Generated sequences in which a few frames decide the label."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from scatterzoo.core.data import Data, Split, seeded
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, NonNegative
from scatterzoo.core.streams import Place, binary_input


class PlantedBatch(NamedTuple):
    features: Tensor  # [B, T, D]
    labels: Tensor  # [B]
    planted: Tensor  # [B, T], True at the frames that decide the label; for scoring only


class PlantedData(Data):
    """Each frame shows one class in one scene, as the sum of their two directions and noise.

    Frames of the first scene show the sequence's label, and all others a random class. Every frame
    has length 1 and the planted ones lie anywhere, so neither norm nor position gives them away.

    Args:
        length: Frames a sequence.
        planted: Frames that show the label.
        classes: The number of labels.
        scenes: The number of scenes. The planted frames share one, which no other frame has.
        feature_size: Features a frame.
        noise: The deviation of each feature, beside class and scene directions of length 1.
        train_size: Sequences an epoch, each drawn afresh.
        val_size: Validation sequences.
        test_size: Test sequences.
    """

    kind = "planted"

    def __init__(
        self,
        *,
        length: Count = 320,
        planted: Count = 8,
        classes: Count = 8,
        scenes: Count = 16,
        feature_size: Count = 32,
        noise: NonNegative = 0.15,
        train_size: Count = 32_000,
        val_size: Count = 256,
        test_size: Count = 2000,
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

    def learn_metadata(self) -> dict[str, Any]:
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


def read_sequences(place: Place) -> np.ndarray:
    """The numbers in a NumPy ``.npy`` file, or on standard input."""
    try:
        return np.asarray(np.load(binary_input(place)), dtype=np.float32)
    except (ValueError, EOFError):
        raise UserError(
            f"{place} is not a .npy file of numbers. This model reads generated sequences; "
            "for a video, use weights=keyframes."
        ) from None
