"""What the application needs from a data set."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from scatterzoo.core import places
from scatterzoo.core.kinds import Named
from scatterzoo.core.settings import Count, Natural

Split = Literal["train", "val", "test"]


def derive_seed(*keys: int | str) -> int:
    """A 63-bit seed that depends on every key, and is the same in every process."""
    numbers = [int.from_bytes(key.encode(), "big") if isinstance(key, str) else key for key in keys]
    entropy = np.random.SeedSequence([len(numbers), *numbers])
    return int(entropy.generate_state(1, np.uint64)[0]) >> 1


def seeded(*keys: int | str) -> torch.Generator:
    """A CPU generator whose stream depends only on ``keys``."""
    return torch.Generator().manual_seed(derive_seed(*keys))


class Data(Named, ABC):
    """A source of batches that holds no position and no random state.

    The application decides which examples make each batch and hands over a seeded generator. That
    is what makes resuming exact and gives each process different data. Read files lazily, a split
    at a time: evaluation never asks for ``train``, and ``test=false`` never asks for ``test``.

    Args:
        seed: Fixes the splits and every generated validation or test example.
        batch_size: Training examples a step, on each process.
        eval_batch_size: Validation and test examples at a time.
        data_dir: Where data sets are kept. May be read-only.
        cache_dir: Where unpacked files and features go.
    """

    section = "data"
    _group = "scatterzoo.data"
    _aliases: ClassVar = {"learn_facts": "learn_metadata", "use_facts": "use_metadata"}

    takes_examples: ClassVar[bool] = False
    """Whether a split is read from ``examples_in_memory`` when it is there."""

    def __init__(
        self,
        *,
        seed: Natural = 0,
        batch_size: Count = 32,
        eval_batch_size: Count = 256,
        data_dir: Path | None = None,
        cache_dir: Path | None = None,
    ) -> None:
        self.seed = seed
        self.batch_size = batch_size
        self.eval_batch_size = eval_batch_size
        self.data_dir = places.data_dir(data_dir)
        self.cache_dir = places.cache_dir(cache_dir)
        self.examples_in_memory: dict[Split, Any] = {}

    @abstractmethod
    def size(self, split: Split) -> int:
        """The number of examples in a split; for generated training data, the number an epoch."""

    @abstractmethod
    def batch(self, split: Split, ids: list[int], generator: torch.Generator) -> Any:
        """Examples ``ids`` of a split, as a dict or named tuple of CPU tensors and plain values.

        All randomness must come from ``generator``.
        """

    def lengths(self, split: Split) -> Sequence[int] | np.ndarray | None:
        """Each example's length, if examples of like length should share a batch."""
        return None

    def learn_metadata(self) -> dict[str, Any]:
        """What the model must know of the training data: a vocabulary, classes, feature sizes.

        The values are plain JSON. They go to the task's constructor and are saved with its weights.
        """
        return {}

    @cached_property
    def model_metadata(self) -> dict[str, Any]:
        """The metadata that batches are encoded with."""
        return self.learn_metadata()

    def use_metadata(self, metadata: dict[str, Any]) -> None:
        """Encode batches for a trained model. Override this to refuse a model that cannot fit."""
        self.model_metadata = metadata

    @property
    def facts(self) -> dict[str, Any]:
        """Another name for ``model_metadata``."""
        return self.model_metadata

    @facts.setter
    def facts(self, metadata: dict[str, Any]) -> None:
        self.model_metadata = metadata

    def notes(self) -> list[str]:
        """What the user should hear about the splits read so far: rows cut, gaps filled."""
        return []
