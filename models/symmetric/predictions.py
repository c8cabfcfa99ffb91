"""What ``predict`` returns, and the files that it writes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from scatterzoo.core.errors import UserError
from scatterzoo.core.files import atomic_write
from scatterzoo.core.tables import write_table
from scatterzoo.layers import symmetric_from_pairs

_MOST_DENSE = 250_000_000  # entries in an NPZ file: a gigabyte


@dataclass(frozen=True)
class Prediction:
    """One symmetric matrix, as a list of its entries, and its forms."""

    name: str
    labels: list[str]  # [n], of the nodes
    pairs: Tensor  # [P, 2], the diagonal included
    values: Tensor  # [P]
    forms: Tensor  # [K], d'Wd for each d

    @property
    def matrix(self) -> Tensor:
        """The dense ``[n, n]`` matrix."""
        return symmetric_from_pairs(self.values, self.pairs, len(self.labels))

    @property
    def form(self) -> float:
        """``d'Wd`` for the first ``d``: a molecule's energy."""
        return float(self.forms[0])


def write_predictions(
    output: str | None, predictions: Iterable[Prediction], forms: Sequence[str], entries: bool
) -> None:
    """Write arrays, or a table whose last columns are called ``forms``.

    With ``entries`` the table has a row for each entry, and otherwise one for each matrix.
    """
    if output and Path(output).suffix.lower() == ".npz":
        _write_arrays(Path(output), list(predictions), entries)
    elif entries:
        write_table(output, ["matrix", "i", "j", "entry", *forms], _entry_rows(predictions))
    else:
        write_table(output, ["matrix", *forms], ([p.name, *_short(p.forms)] for p in predictions))


def _entry_rows(predictions: Iterable[Prediction]) -> Iterator[list[object]]:
    for p in predictions:
        forms = _short(p.forms)
        for (i, j), value in zip(p.pairs.tolist(), _short(p.values), strict=True):
            yield [p.name, p.labels[i], p.labels[j], value, *forms]


def _short(values: Tensor) -> list[float]:
    """Without the digits that float32 does not have."""
    return [float(str(value)) for value in values.numpy()]


def _write_arrays(path: Path, predictions: list[Prediction], entries: bool) -> None:
    sizes = [len(p.labels) for p in predictions]
    n, forms = max(sizes), np.stack([p.forms.numpy() for p in predictions])
    arrays: dict[str, Any] = {
        "names": np.array([p.name for p in predictions]),
        "sizes": np.array(sizes),
        "form": forms[:, 0] if forms.shape[1] == 1 else forms,
    }
    if entries:
        if len(sizes) * n * n > _MOST_DENSE:
            raise UserError(
                f"{len(sizes):,} dense matrices of size {n:,} would take over a gigabyte. Write a "
                "table, which lists only the pairs, or add entries=false."
            )
        arrays["labels"] = np.array([p.labels + [""] * (n - len(p.labels)) for p in predictions])
        arrays["matrix"] = np.zeros((len(sizes), n, n), np.float32)
        for padded, size, p in zip(arrays["matrix"], sizes, predictions, strict=True):
            padded[:size, :size] = p.matrix.numpy()
    try:
        with atomic_write(path) as temporary, temporary.open("wb") as file:
            np.savez(file, **arrays)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error
