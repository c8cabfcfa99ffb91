"""From inputs to predictions, and from predictions to files."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scatterzoo.core.errors import UserError
from scatterzoo.core.streams import as_path, writing
from scatterzoo.core.tables import write_table
from scatterzoo.data.matrices.prices import Prices
from scatterzoo.data.matrices.ragged import Matrices
from scatterzoo.layers import gather_nd, quadratic_form, symmetric_from_pairs
from scatterzoo.models.symmetric.covariance import CovarianceNetwork
from scatterzoo.models.symmetric.model import SymmetricRegressor
from scatterzoo.models.symmetric.scaled import SquareRegressor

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


def entries_at_pairs(network: SymmetricRegressor, batch: Matrices) -> tuple[Tensor, Tensor]:
    """The diagonal ``[N]``, and the entries ``[P]`` at the batch's pairs."""
    if not isinstance(network, SquareRegressor):
        return network.entries(batch.nodes, batch.features, batch.pairs)
    found = [
        gather_nd(matrix, pairs).tensor_split([len(matrix)])
        for matrix, pairs in zip(_dense(network, batch), batch.local_pairs(), strict=True)
    ]
    return torch.cat([on for on, _ in found]), torch.cat([off for _, off in found])


def predict_matrices(network: SymmetricRegressor, batch: Matrices) -> list[Prediction]:
    """Each matrix's forms, and every entry of it that need not be zero."""
    forms = network(*batch.inputs).T.cpu()
    if isinstance(network, SquareRegressor):
        listed = [_triangle(matrix) for matrix in _dense(network, batch)]
    else:
        values = batch.split(*entries_at_pairs(network, batch))
        listed = list(zip(batch.local_pairs(), values, strict=True))
    parts = zip(batch.names, batch.node_labels(), listed, forms, strict=True)
    return [
        Prediction(str(name), labels, pairs.cpu(), entries.cpu(), own)
        for name, labels, (pairs, entries), own in parts
    ]


def predict_covariance(network: CovarianceNetwork, prices: Prices, portfolios: Any) -> Prediction:
    """The forecast after the last row. Warns of what was mended or left out."""
    assets, notes = prices.latest()
    for note in (*prices.notes, *notes):
        warnings.warn(note, stacklevel=3)
    d = prices.weights(portfolios, assets)
    history = prices.history(len(prices.dates) - 1, assets)
    matrix = network(history[None].to(next(network.parameters()).device))[0].cpu()
    name, labels = str(prices.dates[-1]), prices.assets[assets].tolist()
    return Prediction(name, labels, *_triangle(matrix), quadratic_form(matrix, d))


def _dense(network: SquareRegressor, batch: Matrices) -> Iterator[Tensor]:
    return network.matrices(batch.nodes, batch.features, batch.pairs, batch.sizes)


def _triangle(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The pairs and the values of the upper triangle."""
    pairs = torch.triu_indices(len(matrix), len(matrix), device=matrix.device).T
    return pairs, gather_nd(matrix, pairs)


def write_predictions(
    output: str | None, predictions: Iterable[Prediction], forms: Sequence[str], entries: bool
) -> None:
    """Write arrays, or a table whose last columns are called ``forms``.

    With ``entries`` the table has a row for each entry, and otherwise one for each matrix.
    """
    if (path := as_path(output)) and path.suffix.lower() == ".npz":
        _write_arrays(path, list(predictions), entries)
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
    with writing(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)
