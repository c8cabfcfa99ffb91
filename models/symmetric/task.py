"""Training a matrix through its forms: the shared task, and the one for users' own pairs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from scatterzoo.core.data import Data, seeded
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, Positive
from scatterzoo.core.task import History, Result, Task
from scatterzoo.data.matrices.arrays import from_arrays
from scatterzoo.data.matrices.files import read_matrices
from scatterzoo.data.matrices.layout import Columns, Layout, check_size
from scatterzoo.data.matrices.ragged import Matrices, chunks
from scatterzoo.layers import gather_nd, scatter, symmetric_from_pairs
from scatterzoo.models.symmetric import figures
from scatterzoo.models.symmetric.baselines import Ridge, linear_design
from scatterzoo.models.symmetric.figures import Shown
from scatterzoo.models.symmetric.network import Definite, MatrixModel, SymmetricRegressor
from scatterzoo.models.symmetric.predictions import Prediction, write_predictions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SAMPLE_ENTRIES = 1_000_000  # The scaling and the baseline are fitted to at most about this many.
_PREDICT_ENTRIES = 100_000  # go through the network together
_METRICS = {"_form": "", "_entries": "entry_", "_linear": "baseline/linear/"}


class FormTask(Task):
    """Fits ``d'Wd`` by squared error, which turns linear beyond ``huber`` times its first size."""

    model: MatrixModel
    baseline: Ridge | None

    def __init__(self, *, huber: Positive | None) -> None:
        super().__init__()
        self.huber = huber
        self._sample: Matrices | None = None

    @abstractmethod
    def design(self, batch: Matrices) -> Tensor:
        """``[K, B, D]``, the linear baseline's features."""

    @abstractmethod
    def curves(self, batch: Matrices, entries: Tensor) -> Figure:
        """The pairs' predicted entries against what they are made from."""

    def prepare(self, data: Data) -> None:
        order = torch.randperm(data.size("train"), generator=seeded(data.seed, "sample"))
        parts, entries = [], 0
        for number, ids in enumerate(order.split(data.batch_size)):
            parts.append(data.batch("train", ids.tolist(), seeded(data.seed, "sample", number)))
            if (entries := entries + len(parts[-1].all_pairs)) > _SAMPLE_ENTRIES:
                break
        sample = Matrices.join(parts)
        assert sample.forms is not None
        self.model.calibrate(sample)
        if self.baseline is not None:
            self.baseline.fit(torch.cat([self.design(part) for part in parts], 1), sample.forms)
        self._sample = sample.take(range(min(len(sample), 256)))

    def inherit(self, source: Task) -> list[str]:
        """Keep the trained network, and refit its outputs if the new data is in other units."""
        own_spread, own_baseline = float(self.model.spread), self.baseline
        self.baseline = None
        notes = super().inherit(source)
        self.baseline = own_baseline
        if self._sample is not None:
            error = (self.model(self._sample) - self._sample.forms).square().mean().sqrt()
            if error > 3 * own_spread:  # far worse than no network at all
                self.model.recalibrate(self._sample)
                notes.append("the scale and offsets of the outputs are refitted to the new data")
        return notes

    def loss(self, batch: Matrices) -> dict[str, Tensor]:
        error = (self.model(batch) - batch.forms) / self.model.spread
        if self.huber is None:
            return {"loss": error.square().mean()}
        zero = torch.zeros_like(error)
        return {"loss": torch.nn.functional.smooth_l1_loss(error, zero, beta=self.huber)}

    def assess(self, batch: Matrices, *, final: bool) -> list[Result]:
        assert batch.forms is not None
        forms, count = self.model(batch), len(batch)
        owner = torch.arange(count).repeat(len(forms))
        sums = {"_form": _sums(forms, batch.forms, owner, count)}
        if batch.diagonal is not None and batch.entries is not None:
            predicted, true = self._entries(batch)
            owners = batch.all_owners[len(batch.all_owners) - len(true) :]
            sums["_entries"] = _sums(predicted, true, owners.cpu(), count)
        if final and self.baseline is not None:
            sums["_linear"] = _sums(self.baseline(self.design(batch)), batch.forms, owner, count)
        ours, theirs = (x.T.squeeze(1).tolist() for x in (forms, batch.forms))
        results: list[Result] = []
        for k, size in enumerate(batch.sizes.tolist()):
            own = {key: rows[k] for key, rows in sums.items()}
            errors = {
                f"{_METRICS[key]}mae": own[key][3] / max(own[key][0], 1)
                for key in ("_form", "_entries")
                if key in own
            }
            about = {"name": str(batch.names[k]), "size": size, "form": ours[k], "true": theirs[k]}
            results.append({**about, **errors, **own})
        return results

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        metrics = {}
        for key, prefix in _METRICS.items():
            if key in results[0]:
                columns = zip(*(result[key] for result in results), strict=True)
                count, total, squares, absolute, squared = map(sum, columns)
                count = max(count, 1)
                metrics[f"{prefix}mae"] = absolute / count
                if key != "_entries":
                    metrics[f"{prefix}rmse"] = (squared / count) ** 0.5
                if (variation := squares - total**2 / count) > 1e-12 * squares:
                    metrics[f"{prefix}r2"] = 1 - squared / variation
        return metrics

    def figures(self, batch: Matrices, history: History) -> dict[str, Figure]:
        assert batch.forms is not None
        panels = {"d'Wd": (self.model(batch).cpu().numpy(), batch.forms.cpu().numpy())}
        if batch.entries is not None:
            predicted, true = self._entries(batch)
            panels["entries"] = predicted.cpu().numpy(), true.cpu().numpy()
        entries, batch = self.model.entries(batch)[1].cpu(), batch.to(torch.device("cpu"))
        shown = [self._shown(batch.take([k])) for k in range(min(len(batch), 3))]
        return {
            "Matrices": figures.matrix_figure(shown),
            "Parity": figures.parity_figure(panels),
            "Pair curves": self.curves(batch, entries),
        }

    def predictions(self, matrices: Matrices) -> Iterator[Prediction]:
        """Each matrix and its forms, worked out a bounded number of pairs at a time."""
        for ids in chunks(matrices.sizes + matrices.counts, _PREDICT_ENTRIES):
            batch = matrices.take(ids).to(self.device)
            with self.evaluating():
                forms, listed = self.model(batch).T.cpu(), self.model.listed(batch)
            for k, labels in enumerate(batch.node_labels()):
                values, pairs = listed[k]
                yield Prediction(str(batch.names[k]), labels, pairs.cpu(), values.cpu(), forms[k])

    def _entries(self, batch: Matrices) -> tuple[Tensor, Tensor]:
        """Predicted and true entries. A diagonal that is zero in both would flatter the model."""
        assert batch.diagonal is not None and batch.entries is not None
        on, off = self.model.entries(batch)
        if not (on.any() or batch.diagonal.any()):
            return off, batch.entries
        return torch.cat([on, off]), torch.cat([batch.diagonal, batch.entries])

    def _shown(self, one: Matrices) -> Shown:
        def corner(values: Tensor, pairs: Tensor) -> np.ndarray:
            inside = (pairs < figures.MOST_ROWS).all(1)
            size = min(len(one.nodes), figures.MOST_ROWS)
            return symmetric_from_pairs(values[inside], pairs[inside], size).numpy()

        true = None
        if one.diagonal is not None and one.entries is not None:
            true = corner(torch.cat([one.diagonal, one.entries]), one.all_pairs)
        (ours,) = self.predictions(one)
        return Shown(ours.name, ours.labels, corner(ours.values, ours.pairs), true)


def _sums(predicted: Tensor, true: Tensor, owner: Tensor, count: int) -> list[list[float]]:
    """For each matrix: a count, and sums of the values, their squares, |error| and error^2."""
    true = true.flatten().cpu().double()
    error = predicted.flatten().cpu() - true
    terms = torch.stack([torch.ones_like(true), true, true**2, error.abs(), error**2], 1)
    return scatter(terms, owner, 0, count).tolist()


class SymmetricTask(FormTask):
    """Matrices from lists of pairs with any features."""

    kind = "symmetric"
    architecture = ("node_width", "pair_width", "diagonal", "positive_definite")
    model: SymmetricRegressor

    def __init__(
        self,
        *,
        node_width: Count,
        pair_width: Count,
        diagonal: Literal["auto", "learned", "zero"],
        positive_definite: Definite,
        max_dense_size: Count,
        pair_features: list[str],
        node_features: list[str],
        columns: Columns,
        has_diagonal: bool,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        definite = positive_definite != "none"
        if definite and diagonal == "zero":
            raise UserError(
                "A positive definite matrix needs a diagonal: use model.diagonal=learned."
            )
        self.layout, self.columns = Layout(tuple(pair_features), tuple(node_features)), columns
        self.max_dense_size = max_dense_size
        self.model = SymmetricRegressor(
            len(node_features),
            len(pair_features),
            node_width,
            pair_width,
            diagonal=diagonal == "learned" or (diagonal == "auto" and (has_diagonal or definite)),
            positive_definite=positive_definite,
        )
        self.baseline = Ridge(2 + 2 * len(node_features) + len(pair_features), rescale=True)

    def design(self, batch: Matrices) -> Tensor:
        self._check_dense(batch)
        return linear_design(batch)

    def curves(self, batch: Matrices, entries: Tensor) -> Figure:
        true = None if batch.entries is None else batch.entries.numpy()
        names = [
            *self.layout.pair_features,
            *(f"{n}, mean of both" for n in self.layout.node_features),
        ]
        both = gather_nd(batch.nodes, batch.pairs[..., None]).mean(1)
        axes = torch.cat([batch.features, both], 1).T.numpy()
        points = [figures.Points(x, entries.numpy(), true) for x in axes]
        return figures.curve_figure(dict(zip(names, points, strict=True)), "entry")

    def predict(self, inputs: Mapping[str, Any]) -> list[Prediction]:
        """``inputs`` holds arrays under the names of the NPZ layout, such as ``features``."""
        if not isinstance(inputs, Mapping):
            raise UserError(
                f"Pass a dict of arrays, such as {{'features': x}}, not {type(inputs).__name__}."
            )
        matrices, _ = from_arrays(inputs, "The input", self.layout)
        self._check_dense(matrices)
        return list(self.predictions(matrices))

    def predict_file(
        self,
        input: str,
        output: str | None,
        *,
        entries: bool = True,
        decimal: Literal["point", "comma"] | None = None,
        max_size: Count = 1_000_000,
    ) -> None:
        matrices, _ = read_matrices(
            input, self.columns, self.layout, decimal=decimal, limit=max_size, setting="max_size"
        )
        self._check_dense(matrices)
        count = len(matrices.d)
        forms = ["form"] if count == 1 else [f"form {k}" for k in range(count)]
        write_predictions(output, self.predictions(matrices), forms, entries)

    def _check_dense(self, matrices: Matrices) -> None:
        if self.model.positive_definite == "square":
            fix = "model.max_dense_size, or train with model.positive_definite=dominant"
            check_size(
                "A square, which is dense,", int(matrices.sizes.max()), self.max_dense_size, fix
            )
