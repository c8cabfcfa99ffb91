"""Examples that a caller holds in memory."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from scatterzoo.core.errors import UserError


def each_example(examples: Any, split: str) -> Iterator[tuple[str, Any]]:
    """The items of a list, a torch ``Dataset``, a ``datasets.Dataset`` or a DataFrame.

    Each comes with its name for messages, such as ``train[3]``. A table's rows are dicts.
    """
    if isinstance(examples, str | os.PathLike):
        raise UserError(f"{split}= takes examples in memory. Give a file as 'data.{split}=PATH'.")
    if hasattr(examples, "itertuples"):
        items = examples.to_dict("records")
    elif isinstance(examples, Dataset) and not isinstance(examples, IterableDataset):
        items = map(examples.__getitem__, range(len(examples)))  # type: ignore[arg-type]
    elif isinstance(examples, Iterable) and not isinstance(examples, Mapping):
        items = examples
    else:
        raise UserError(
            f"{split}= takes a list, a Dataset or a DataFrame, not {type(examples).__name__}."
        )
    return ((f"{split}[{number}]", item) for number, item in enumerate(items))
