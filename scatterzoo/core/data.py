"""The base ``LightningDataModule``: a subclass says how to make a batch, and gets the loaders."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader

from scatterzoo.core import places
from scatterzoo.core.batches import EvaluationSampler, TrainingSampler, loader
from scatterzoo.core.kinds import Named
from scatterzoo.core.seeds import derive_seed, seeded
from scatterzoo.core.settings import Count, Natural

__all__ = ["Data", "Split", "derive_seed", "seeded"]

Split = Literal["train", "val", "test"]


class Data(Named, LightningDataModule, ABC):
    """A source of batches that holds no position and no random state.

    The loaders decide which examples make each batch and hand over a seeded generator. That is
    what makes resuming exact and gives each process different data. Read files lazily, a split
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
        super().__init__()
        portable = {key: value for key, value in self.settings.items() if key not in places.FOLDERS}
        self.save_hyperparameters(portable, logger=False)
        self.seed = seed
        self.batch_size = batch_size
        self.eval_batch_size = eval_batch_size
        self.data_dir = places.data_dir(data_dir)
        self.cache_dir = places.cache_dir(cache_dir)
        self.examples_in_memory: dict[Split, Any] = {}
        self._notes: list[str] = []
        self._epochs_drawn = 0
        self.configure_loader(seed=seed)

    @abstractmethod
    def size(self, split: Split) -> int:
        """The number of examples in a split; for generated training data, the number an epoch."""

    @abstractmethod
    def batch(self, split: Split, ids: list[int], generator: torch.Generator) -> Any:
        """Examples ``ids`` of a split, as a dict or named tuple of CPU tensors and plain values.

        All randomness must come from ``generator``.
        """

    def has_split(self, split: Split) -> bool:
        """False to do without validation, and keep the last weights, or without a test."""
        return True

    def lengths(self, split: Split) -> Sequence[int] | np.ndarray | None:
        """Each example's length, if examples of like length should share a batch."""
        return None

    def eval_batch_limits(self, split: Split) -> np.ndarray | None:
        """The largest batch that each example may be in, if long ones need smaller batches."""
        return None

    def notes(self) -> list[str]:
        """What the user should hear about the splits read so far: rows cut, gaps filled."""
        return list(self._notes)

    def _note(self, *notes: str) -> None:
        """Add to ``notes`` what it does not say yet."""
        self._notes += [note for note in notes if note not in self._notes]

    def reads_in_folder(self, path: Path) -> bool:
        """Whether this file of a folder is read. No output may replace it, nor may it change."""
        return True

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

    def configure_loader(self, *, seed: int, workers: int = 0, multiple: int = 1) -> None:
        """Set the training loader's ``TrainingSampler``, and its number of workers."""
        self._sampler_options, self._loader_workers = (seed, multiple), workers

    def train_dataloader(self) -> DataLoader:
        """Each pass over the loader is the next epoch."""
        return loader(TrainingSampler(self, *self._sampler_options), self._loader_workers)

    def val_dataloader(self) -> Any:
        """With no such split, an empty list, which has a Trainer skip validation."""
        return loader(EvaluationSampler(self, "val")) if self.has_split("val") else []

    def test_dataloader(self) -> DataLoader:
        return loader(EvaluationSampler(self, "test"))

    def predict_dataloader(self) -> DataLoader:
        """The test split, in its own order."""
        return loader(EvaluationSampler(self, "test", by_length=False))

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int = 0
    ) -> Any:
        model = self.trainer.lightning_module if self.trainer else None
        if model is not None and is_overridden("transfer_batch_to_device", model):
            return model.transfer_batch_to_device(batch, device, dataloader_idx)
        if device.type == "cpu":  # Walking through a batch's lists of text is not free.
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "trainer": None}  # A loader's worker has no use for it.
