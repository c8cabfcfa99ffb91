"""The task of forecasting covariances, trained on the realised variance of portfolios."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from scatterzoo.core.settings import Count, NonNegative, UserPath
from scatterzoo.core.task import History, Result, Task, mean_of
from scatterzoo.data.matrices.market import Window
from scatterzoo.data.matrices.prices import YEAR, Prices, as_prices, read_portfolios, read_prices
from scatterzoo.layers import gather_nd, quadratic_form
from scatterzoo.models.symmetric import figures
from scatterzoo.models.symmetric.baselines import covariance_estimates
from scatterzoo.models.symmetric.covariance import CovarianceNetwork
from scatterzoo.models.symmetric.predictions import Prediction, write_predictions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_ASSETS = 2000


def realised_variance(future: Tensor, portfolios: Tensor) -> Tensor:
    """``[..., days, n]`` returns and ``[..., K, n]`` weights give ``[..., K]``, with zero mean."""
    return (portfolios @ future.mT).square().mean(-1)


def qlike(matrix: Tensor, future: Tensor, portfolios: Tensor) -> Tensor:
    """The portfolios' mean ``r - log r - 1``, with ``r`` the realised variance over ``d'Wd``."""
    forecast = quadratic_form(matrix.unsqueeze(-3), portfolios)
    ratio = (realised_variance(future, portfolios) / forecast).clamp(min=1e-6)  # No price moved.
    return (ratio - ratio.log() - 1).mean(-1)


def minimum_variance(matrix: Tensor) -> Tensor:
    """``[..., 1, n]``, the weights that sum to 1 and have the smallest ``d'Wd``."""
    # A sample covariance is singular when there are more assets than days.
    lift = matrix.diagonal(0, -2, -1).diag_embed() * 1e-9
    weights = torch.linalg.solve(matrix + lift, torch.ones_like(matrix[..., :1])).mT
    return weights / weights.sum(-1, keepdim=True)


class CovarianceTask(Task):
    """The loss is QLIKE on random portfolios, plus ``min_variance`` times the logarithm of the
    realised variance of the portfolio that the forecast holds to be safest."""

    kind = "symmetric_covariance"
    architecture = ("node_width", "pair_width", "freedom")

    def __init__(
        self,
        *,
        node_width: Count,
        pair_width: Count,
        freedom: NonNegative,
        min_variance: NonNegative,
    ) -> None:
        super().__init__()
        self.min_variance = min_variance
        self.model = CovarianceNetwork(node_width, pair_width, freedom)

    def loss(self, batch: list[Window]) -> dict[str, Tensor]:
        future = torch.stack([window.future for window in batch])
        portfolios = torch.stack([window.portfolios for window in batch])
        matrix = self.model(torch.stack([window.history for window in batch]))
        with torch.autocast(self.device.type, enabled=False):
            fit = qlike(matrix, future, portfolios).mean()
            risk = realised_variance(future, minimum_variance(matrix)).clamp(min=1e-20).log().mean()
        return {"loss": fit + self.min_variance * risk, "qlike": fit}

    def assess(self, batch: list[Window], *, final: bool) -> list[Result]:
        results = []
        for window in batch:
            future, portfolios = window.future.cpu().double(), window.portfolios.cpu().double()
            matrices = {"": self.model(window.history[None])[0].cpu().double()}
            if final:
                estimates = covariance_estimates(window.history.cpu().double())
                matrices |= {f"baseline/{name}/": matrix for name, matrix in estimates.items()}
            result: Result = {"date": window.date, "assets": len(window.assets)}
            for prefix, matrix in matrices.items():
                risk = realised_variance(future, minimum_variance(matrix))
                result[f"{prefix}qlike"] = float(qlike(matrix, future, portfolios))
                result[f"{prefix}min_variance_vol"] = 100 * math.sqrt(YEAR * float(risk))
            results.append(result)
        return results

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        metrics = mean_of(results, *(key for key in results[0] if key.endswith("qlike")))
        for key in (key for key in results[0] if key.endswith("min_variance_vol")):
            metrics[key] = math.sqrt(sum(result[key] ** 2 for result in results) / len(results))
        # Resampled together, the differences from the best baseline get paired intervals.
        for key in ("qlike", "min_variance_vol"):
            if rivals := [value for name, value in metrics.items() if name.endswith(f"/{key}")]:
                metrics[f"{key}_gain"] = min(rivals) - metrics[key]
        risk = 2 * math.log(max(metrics["min_variance_vol"], 1e-10))
        return {**metrics, "objective": metrics["qlike"] + self.min_variance * risk}

    def predict(self, inputs: Any, portfolios: Any = None) -> Prediction:
        """The covariance of daily returns after the last of the prices ``[days, assets]``.

        The forms are the variances of ``portfolios [K, assets]``, by default of equal weights.
        """
        return self._forecast(as_prices(inputs), portfolios)

    def predict_file(
        self,
        input: str,
        output: str | None,
        *,
        portfolios: UserPath | None = None,
        entries: bool = True,
        decimal: Literal["point", "comma"] | None = None,
        day_first: bool | None = None,
        max_assets: Count = _MAX_ASSETS,
    ) -> None:
        prices = read_prices(
            input, decimal=decimal, day_first=day_first, limit=max_assets, setting="max_assets"
        )
        weights = read_portfolios(portfolios, prices.assets, decimal) if portfolios else None
        forms = (
            ["variance"] if weights is None else [f"variance {k + 1}" for k in range(len(weights))]
        )
        write_predictions(output, [self._forecast(prices, weights)], forms, entries)

    def _forecast(self, prices: Prices, portfolios: Any) -> Prediction:
        assets, notes = prices.latest()
        for note in (*prices.notes, *notes):
            warnings.warn(note, stacklevel=3)
        d = prices.weights(portfolios, assets)
        with self.evaluating():
            history = prices.history(len(prices.dates) - 1, assets)
            matrix = self.model(history[None].to(self.device))[0].cpu()
        pairs = torch.triu_indices(len(assets), len(assets)).T
        name, labels = str(prices.dates[-1]), prices.assets[assets].tolist()
        return Prediction(name, labels, pairs, gather_nd(matrix, pairs), quadratic_form(matrix, d))

    def figures(self, batch: list[Window], history: History) -> dict[str, Figure]:
        shown, forms, correlations = [], [], []
        for window in batch[:: len(batch) // 60 + 1]:
            past = window.history[-YEAR:].nan_to_num()
            after = window.future.T @ window.future / len(window.future)
            matrices = torch.stack([past.T @ past, self.model(window.history[None])[0], after])
            forms.append(quadratic_form(matrices[1:, None], window.portfolios).cpu())
            corner = matrices[:, : figures.MOST_ROWS, : figures.MOST_ROWS].cpu()
            shown.append(
                figures.Shown(window.date, window.assets.tolist(), *(YEAR * corner[1:]).numpy())
            )
            size = corner.diagonal(0, 1, 2).clamp(min=1e-20).rsqrt()
            i, j = torch.triu_indices(size.shape[1], size.shape[1], 1)
            correlations.append(corner[:, i, j] * size[:, i] * size[:, j])
        forecast, realised = 100 * np.sqrt(YEAR * torch.cat(forms, 1).clamp(min=1e-12).numpy())
        curve = {"last year's correlation": figures.Points(*torch.cat(correlations, 1).numpy())}
        return {
            "Yearly covariances": figures.matrix_figure(shown[:: -(-len(shown) // 3)], "realised"),
            "Parity": figures.parity_figure(
                {"yearly volatility, %": (forecast, realised)}, log=True
            ),
            "Pair curve": figures.curve_figure(curve, "next month's correlation"),
        }
