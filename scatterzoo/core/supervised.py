"""A task around any ``nn.Module``, and data around any torch ``Dataset``."""

import random
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.utils.data import Subset, default_collate

from scatterzoo.core.data import Data, Split
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Object
from scatterzoo.core.splits import describe_held_out, hold_out, share_of, shuffled
from scatterzoo.core.task import Result, Task, mean_of

__all__ = ["Datasets", "Supervised"]


class Supervised(Task):
    """Minimises ``criterion(network(*inputs), target)`` over batches ``(*inputs, target)``.

    The default criterion is cross-entropy. The metrics are ``loss`` and, for class numbers,
    ``accuracy``.
    """

    kind = "supervised"

    def __init__(self, *, network: Object, criterion: Object = None) -> None:
        super().__init__()
        if not isinstance(network, torch.nn.Module):
            raise UserError(f"model.network must be an nn.Module, not {type(network).__name__}.")
        self.network, self.criterion = network, criterion or torch.nn.CrossEntropyLoss()

    def forward(self, *inputs: Any) -> Tensor:
        return self.network(*inputs)

    def loss(self, batch: Sequence[Any]) -> dict[str, Tensor]:
        *inputs, target = _checked(batch)
        return {"loss": self.criterion(self(*inputs), target)}

    def evaluation_step(self, batch: Sequence[Any], *, final: bool) -> list[Result]:
        *inputs, target = _checked(batch)
        output = self(*inputs)
        each = zip(output.split(1), target.split(1), strict=True)
        columns = {"loss": torch.stack([self.criterion(*example) for example in each])}
        if output.ndim == 2 and target.ndim == 1 and not target.is_floating_point():
            columns["prediction"] = output.argmax(1)
            columns["accuracy"] = (output.argmax(1) == target).float()
        else:
            columns["prediction"] = output
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        return mean_of(results, "loss", "accuracy")

    def predict(self, inputs: Any) -> Tensor:
        """The network's output for a batch of inputs, or a tuple of batches."""
        inputs = inputs if isinstance(inputs, tuple) else (inputs,)
        with self.evaluating():
            return self(*(torch.as_tensor(x, device=self.device) for x in inputs))


def _checked(batch: Any) -> Sequence[Any]:
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise UserError("Each example must be a tuple (input, target), with one or more inputs.")
    return batch


class Datasets(Data):
    """Map-style data sets. Their random transforms are seeded, so that resuming is exact.

    Args:
        train, val, test: The data sets. A split that has none is held out of ``train``.
        collate_fn: Makes a batch of a list of examples.
        val_share, test_share: How much to hold out.
    """

    kind = "datasets"
    takes_examples = True

    def __init__(
        self,
        *,
        train: Object = None,
        val: Object = None,
        test: Object = None,
        collate_fn: Object = None,
        val_share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1,
        test_share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.given: dict[Split, Any] = {"train": train, "val": val, "test": test}
        self.shares: dict[Split, float] = {"val": val_share, "test": test_share}
        self.collate_fn = collate_fn or default_collate

    def size(self, split: Split) -> int:
        return len(self._splits[split])

    def batch(self, split: Split, ids: list[int], generator: torch.Generator) -> Any:
        seed, states = generator.initial_seed(), (random.getstate(), np.random.get_state())
        with torch.random.fork_rng(devices=[]):
            try:
                torch.default_generator.manual_seed(seed)
                random.seed(seed)
                np.random.seed(seed % 2**32)
                return self.collate_fn([self._splits[split][i] for i in ids])
            finally:
                random.setstate(states[0])
                np.random.set_state(states[1])

    @cached_property
    def _splits(self) -> dict[Split, Any]:
        given = {k: v for k, v in (self.given | self.examples_in_memory).items() if v is not None}
        for split, examples in given.items():
            if isinstance(examples, str | dict) or not hasattr(examples, "__len__"):
                raise UserError(
                    f"data.{split} must be a Dataset with a length, not {type(examples).__name__}. "
                    f"Name its class with data.{split}._target_=MODULE.CLASS."
                )
        if "train" not in given:
            return dict.fromkeys(self.given, ()) | given
        count = len(whole := given["train"])
        counts = {k: share_of(count, share) for k, share in self.shares.items() if k not in given}
        parts = hold_out(shuffled(count, self.seed, "split"), counts, "examples")
        self._note(*describe_held_out(counts, count, "examples"))
        return given | {split: Subset(whole, sorted(ids.tolist())) for split, ids in parts.items()}
