"""The LightningModules: matrices from any pairs, molecules' energies, and covariance forecasts."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from scatterzoo.core.data import Data
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, NonNegative, Positive, UserPath
from scatterzoo.core.task import History, Result, Task
from scatterzoo.data.matrices.arrays import from_arrays
from scatterzoo.data.matrices.files import MAX_SIZE, read_matrices
from scatterzoo.data.matrices.geometry import Geometry
from scatterzoo.data.matrices.layout import Columns, Layout, check_size
from scatterzoo.data.matrices.market import Window
from scatterzoo.data.matrices.prices import MAX_ASSETS, as_prices, read_portfolios, read_prices
from scatterzoo.data.matrices.ragged import Matrices, chunks
from scatterzoo.data.matrices.xyz import MAX_ATOMS, Molecule, as_molecules, read_molecules
from scatterzoo.models.symmetric import baselines, calibration, figures, loading, metrics
from scatterzoo.models.symmetric.covariance import (
    CovarianceConfig,
    CovarianceNetwork,
    minimum_variance,
    qlike,
    realised_variance,
)
from scatterzoo.models.symmetric.energy import EnergyConfig, EnergyNetwork
from scatterzoo.models.symmetric.model import RegressorConfig, form_loss
from scatterzoo.models.symmetric.predict import (
    Prediction,
    entries_at_pairs,
    predict_covariance,
    predict_matrices,
    write_predictions,
)
from scatterzoo.models.symmetric.scaled import ScaledRegressor, SquareRegressor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PREDICT_ENTRIES = 100_000  # go through the network together
_PREDICT_ATOMS = 10_000  # are described at a time
_MOST_RIDGE_FEATURES = 4000  # Beyond this, the baseline would take longer than the network.


class FormTask(Task):
    """Fits ``d'Wd``, beside a ridge regression as the baseline ``linear``."""

    network: calibration.Calibrated

    def __init__(self, *, huber: Positive | None) -> None:
        super().__init__()
        self.huber = huber
        self._sample: Matrices | None = None

    @property
    def model(self) -> calibration.Calibrated:
        """Another name for ``network``."""
        return self.network

    @abstractmethod
    def design(self, batch: Matrices) -> Tensor:
        """``[K, B, D]``, the linear baseline's features."""

    @abstractmethod
    def curves(self, batch: Matrices, entries: Tensor) -> Figure:
        """The pairs' predicted entries against what they are made from."""

    def prepare(self, data: Data) -> None:
        batches = calibration.sample_batches(data)
        sample = Matrices.join(batches)
        assert sample.forms is not None
        calibration.calibrate(self.network, sample)
        if isinstance(ridge := self.baseline_models.get("linear"), baselines.Ridge):
            ridge.fit(torch.cat([self.design(batch) for batch in batches], 1), sample.forms)
        self._sample = sample.take(range(min(len(sample), 256)))

    def load_pretrained(self, source: Task) -> list[str]:
        """Keep the trained network, and refit its outputs if the new data is in other units."""
        untrained_error = float(self.network.spread)
        notes = super().load_pretrained(source)
        if (sample := self._sample) is not None:
            error = (self.network(*sample.inputs) - sample.forms).square().mean().sqrt()
            if error > 3 * untrained_error:
                calibration.recalibrate(self.network, sample)
                notes.append("the scale and offsets of the outputs are refitted to the new data")
        return notes

    def loss(self, batch: Matrices) -> dict[str, Tensor]:
        assert batch.forms is not None
        forms = self.network(*batch.inputs)
        return {"loss": form_loss(forms, batch.forms, self.network.spread, self.huber)}

    def evaluation_step(self, batch: Matrices, *, final: bool) -> list[Result]:
        linear = None
        if final and "linear" in self.baseline_models:
            linear = self.baseline_models["linear"](self.design(batch).cpu())
        return metrics.form_results(self.network, batch, linear)

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        return metrics.form_metrics(results)

    def figures(self, batch: Matrices, history: History) -> dict[str, Figure]:
        _, entries = entries_at_pairs(self.network, batch)
        return {
            "Matrices": figures.matrices(self.network, batch),
            "Parity": figures.parity(self.network, batch),
            "Pair curves": self.curves(batch.to(torch.device("cpu")), entries.cpu()),
        }

    def predictions(self, matrices: Matrices) -> Iterator[Prediction]:
        """Each matrix and its forms, worked out a bounded number of pairs at a time."""
        for ids in chunks(matrices.sizes + matrices.counts, _PREDICT_ENTRIES):
            with self.evaluating():
                found = predict_matrices(self.network, matrices.take(ids).to(self.device))
            yield from found


class SymmetricTask(FormTask):
    """Matrices from lists of pairs with any features.

    Args:
        node_width: The hidden units for a node.
        pair_width: The hidden units for a pair.
        diagonal: ``learned``, ``zero``, or ``auto``: zero if the data says nothing about it.
        positive_definite: ``dominant``: by a large diagonal, and sparse. ``square``: ``W = A A``.
        max_dense_size: The most nodes with ``positive_definite=square``.
        huber: Errors beyond this share of their first size count linearly. None: all are squared.
        pair_features: From the data, like the rest: the names of a pair's features.
        node_features: The names of a node's features.
        columns: What a table calls its other columns.
        has_diagonal: Whether the data has node features or a true diagonal.
    """

    kind = "symmetric"
    architecture = ("node_width", "pair_width", "diagonal", "positive_definite")
    network: ScaledRegressor

    def __init__(
        self,
        *,
        node_width: Count = RegressorConfig.node_width,
        pair_width: Count = RegressorConfig.pair_width,
        diagonal: loading.Diagonal = loading.DIAGONAL,
        positive_definite: loading.Definite = loading.DEFINITE,
        max_dense_size: Count = 5000,
        huber: Positive | None = None,
        pair_features: list[str],
        node_features: list[str],
        columns: Columns,
        has_diagonal: bool,
    ) -> None:
        super().__init__(huber=huber)
        self.layout, self.columns = Layout(tuple(pair_features), tuple(node_features)), columns
        self.max_dense_size = max_dense_size
        self.network = loading.symmetric_network(
            {
                "node_width": node_width,
                "pair_width": pair_width,
                "diagonal": diagonal,
                "positive_definite": positive_definite,
                **self.layout.metadata(columns, has_diagonal=has_diagonal),
            }
        )
        features = 2 + 2 * len(node_features) + len(pair_features)
        self.baseline_models["linear"] = baselines.Ridge(features, rescale=True)

    def design(self, batch: Matrices) -> Tensor:
        self._check_dense(batch)
        return baselines.linear_design(batch)

    def curves(self, batch: Matrices, entries: Tensor) -> Figure:
        return figures.feature_curves(batch, entries, self.layout)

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
        max_size: Count = MAX_SIZE,
    ) -> None:
        matrices, _ = read_matrices(
            input, self.columns, self.layout, decimal=decimal, limit=max_size, setting="max_size"
        )
        self._check_dense(matrices)
        count = len(matrices.d)
        forms = ["form"] if count == 1 else [f"form {k}" for k in range(count)]
        write_predictions(output, self.predictions(matrices), forms, entries)

    def _check_dense(self, matrices: Matrices) -> None:
        if isinstance(self.network, SquareRegressor):
            fix = "model.max_dense_size, or train with model.positive_definite=dominant"
            check_size(
                "A square, which is dense,", int(matrices.sizes.max()), self.max_dense_size, fix
            )


class EnergyTask(FormTask):
    """A molecule's energy as the sum of its matrix. The baseline is ridge on pair distances.

    Args:
        node_width: The hidden units for an atom.
        pair_width: The hidden units for a pair.
        basis: The bumps that encode a distance.
        components: How many components of an atom's surroundings the network sees.
        huber: Errors beyond this share of their first size count linearly. None: all are squared.
        elements: From the data, like the rest: the symbols that the model knows.
        cutoff: The longest distance of a pair, in angstrom.
        surroundings: Whether atoms come with a description of their neighbours.
        unit: That of the energies, if the data names it.
    """

    kind = "symmetric_energy"
    architecture = ("node_width", "pair_width", "basis", "components")
    network: EnergyNetwork

    def __init__(
        self,
        *,
        node_width: Count = EnergyConfig.node_width,
        pair_width: Count = EnergyConfig.pair_width,
        basis: Annotated[int, Field(ge=2)] = EnergyConfig.basis,
        components: Count = EnergyConfig.components,
        huber: Positive | None = 0.05,
        elements: list[str],
        cutoff: float,
        surroundings: bool,
        unit: str,
    ) -> None:
        super().__init__(huber=huber)
        self.geometry, self.unit = Geometry(tuple(elements), cutoff, surroundings), unit
        self.network = loading.energy_network(
            {
                "node_width": node_width,
                "pair_width": pair_width,
                "basis": basis,
                "components": components,
                **vars(self.geometry),
            }
        )
        features = len(elements) + basis * len(elements) * (len(elements) + 1) // 2
        if features <= _MOST_RIDGE_FEATURES:
            self.baseline_models["linear"] = baselines.Ridge(features, rescale=False)

    def load_pretrained(self, source: Task) -> list[str]:
        assert isinstance(source, EnergyTask)
        if (theirs := source.geometry) != self.geometry:
            raise UserError(
                "The trained model describes molecules differently. Add "
                f"'data.elements=[{','.join(theirs.elements)}]' data.cutoff={theirs.cutoff} "
                f"data.surroundings={str(theirs.surroundings).lower()}. For other elements, train "
                "without init_from."
            )
        return super().load_pretrained(source)

    def design(self, batch: Matrices) -> Tensor:
        return baselines.distance_design(batch, self.network)

    def curves(self, batch: Matrices, entries: Tensor) -> Figure:
        return figures.distance_curves(batch, entries, self.geometry.elements, self.unit)

    def predict(self, inputs: Any) -> list[Prediction]:
        """For an ``ase.Atoms``, a dict of ``symbols`` and ``positions``, or a list of those.

        Each prediction's ``form`` is the energy, in ``self.unit``.
        """
        return list(self._predict(as_molecules(inputs)))

    def predict_file(
        self, input: str, output: str | None, *, entries: bool = True, max_atoms: Count = MAX_ATOMS
    ) -> None:
        molecules = read_molecules(input, max_atoms, "max_atoms")
        write_predictions(output, self._predict(molecules), ["energy"], entries)

    def _predict(self, molecules: Sequence[Molecule]) -> Iterator[Prediction]:
        for molecule in molecules:  # Refuse before the first line is written.
            self.geometry.species(molecule)
        for ids in chunks([len(m.symbols) for m in molecules], _PREDICT_ATOMS):
            yield from self.predictions(self.geometry.matrices([molecules[k] for k in ids]))


class CovarianceTask(Task):
    """Covariance forecasts, trained by QLIKE on the realised variance of random portfolios.

    Args:
        node_width: The hidden units for an asset.
        pair_width: The hidden units for a pair.
        freedom: How far a pair's mix of correlation estimates moves from their plain mean.
        min_variance: The weight, beside QLIKE, of the logarithm of the realised variance of the
            portfolio that the forecast holds to be safest.
    """

    kind = "symmetric_covariance"
    architecture = ("node_width", "pair_width", "freedom")

    def __init__(
        self,
        *,
        node_width: Count = CovarianceConfig.node_width,
        pair_width: Count = CovarianceConfig.pair_width,
        freedom: NonNegative = CovarianceConfig.freedom,
        min_variance: NonNegative = 1.0,
    ) -> None:
        super().__init__()
        self.min_variance = min_variance
        self.network = loading.covariance_network(
            {"node_width": node_width, "pair_width": pair_width, "freedom": freedom}
        )

    @property
    def model(self) -> CovarianceNetwork:
        """Another name for ``network``."""
        return self.network

    def loss(self, batch: list[Window]) -> dict[str, Tensor]:
        future = torch.stack([window.future for window in batch])
        portfolios = torch.stack([window.portfolios for window in batch])
        matrix = self.network(torch.stack([window.history for window in batch]))
        with torch.autocast(self.device.type, enabled=False):
            fit = qlike(matrix, future, portfolios).mean()
            risk = realised_variance(future, minimum_variance(matrix)).clamp(min=1e-20).log().mean()
        return {"loss": fit + self.min_variance * risk, "qlike": fit}

    def evaluation_step(self, batch: list[Window], *, final: bool) -> list[Result]:
        results = []
        for window in batch:
            forecast = self.network(window.history[None])[0]
            rivals = baselines.covariance_estimates(window.history.cpu().double()) if final else {}
            results.append(metrics.forecast_result(window, forecast, rivals))
        return results

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        return metrics.forecast_metrics(results, self.min_variance)

    def figures(self, batch: list[Window], history: History) -> dict[str, Figure]:
        return figures.forecasts(self.network, batch)

    def predict(self, inputs: Any, portfolios: Any = None) -> Prediction:
        """The covariance of daily returns after the last of the prices ``[days, assets]``.

        The forms are the variances of ``portfolios [K, assets]``, by default of equal weights.
        """
        with self.evaluating():
            return predict_covariance(self.network, as_prices(inputs), portfolios)

    def predict_file(
        self,
        input: str,
        output: str | None,
        *,
        portfolios: UserPath | None = None,
        entries: bool = True,
        decimal: Literal["point", "comma"] | None = None,
        day_first: bool | None = None,
        max_assets: Count = MAX_ASSETS,
    ) -> None:
        prices = read_prices(
            input, decimal=decimal, day_first=day_first, limit=max_assets, setting="max_assets"
        )
        weights = read_portfolios(portfolios, prices.assets, decimal) if portfolios else None
        forms = (
            ["variance"] if weights is None else [f"variance {k + 1}" for k in range(len(weights))]
        )
        with self.evaluating():
            prediction = predict_covariance(self.network, prices, weights)
        write_predictions(output, [prediction], forms, entries)
