"""The pair network, and the symmetric matrix that is assembled from it.

Shapes: B matrices with N nodes and P pairs in all; G features a node, F a pair; K vectors d.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu, softplus

from scatterzoo.data.matrices.ragged import Matrices
from scatterzoo.layers import gather_nd, scatter, symmetric_from_pairs

Definite = Literal["none", "dominant", "square"]
_MARGIN = 1e-3  # keeps a positive definite matrix so after rounding


class PairNetwork(nn.Module):
    """One network for every pair. It sees the two nodes only through a sum and a product.

    So ``w_ij`` is ``w_ji``, and relabelling the nodes only moves the outputs around.
    """

    def __init__(
        self,
        node_features: int,
        pair_features: int,
        node_width: int,
        pair_width: int,
        *,
        outputs: int = 1,
        diagonal: bool = True,
    ) -> None:
        super().__init__()
        self.node = nn.Sequential(
            nn.Linear(max(node_features, 1), node_width),
            nn.SiLU(),
            nn.Linear(node_width, node_width),
            nn.SiLU(),
        )
        self.added = nn.Linear(node_width, pair_width)
        self.multiplied = nn.Linear(node_width, pair_width)
        self.pair = nn.Linear(max(pair_features, 1), pair_width)
        self.hidden = nn.Linear(pair_width, pair_width)
        self.off_diagonal = _quiet(nn.Linear(pair_width, outputs))
        self.diagonal = _quiet(nn.Linear(node_width, 1)) if diagonal else None

    def forward(self, nodes: Tensor, features: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """``[N, G]``, ``[P, F]`` and ``[P, 2]`` give ``[N]`` and ``[P, outputs]``."""
        h = self.node(_or_constant(nodes))  # [N, node_width]
        i, j = pairs[:, :1], pairs[:, 1:]
        a, b = self.added(h), self.multiplied(h)  # [N, pair_width]
        x = silu(self.pair(_or_constant(features)) + (gather_nd(a, i) + gather_nd(a, j)))
        x = silu(self.hidden(x) + gather_nd(b, i) * gather_nd(b, j))  # [P, pair_width]
        on = h.new_zeros(len(h)) if self.diagonal is None else self.diagonal(h)[:, 0]
        return on.to(features.dtype), self.off_diagonal(x).to(features.dtype)


def _quiet(layer: nn.Linear) -> nn.Linear:
    """Start near zero, so that the first predictions are the calibrated ones."""
    with torch.no_grad():
        layer.weight.mul_(0.1)
        layer.bias.zero_()
    return layer


def _or_constant(x: Tensor) -> Tensor:
    return x if x.shape[1] else pad(x, (0, 1), value=1.0)


class MatrixModel(nn.Module, ABC):
    """Maps a batch to its matrices' entries, and through them to ``d'Wd``.

    ``scale`` holds the usual size of a learned entry on and off the diagonal, and ``spread`` that
    of a form's error before training. They make the settings independent of the data's units.
    """

    scale: Tensor
    spread: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(2))
        self.register_buffer("spread", torch.ones(()))

    @abstractmethod
    def entries(self, batch: Matrices) -> tuple[Tensor, Tensor]:
        """The diagonal ``[N]``, and the entries ``[P]`` at the batch's pairs."""

    @abstractmethod
    def calibrate(self, sample: Matrices) -> None:
        """Fit the scaling of inputs and outputs to some training data."""

    @abstractmethod
    def recalibrate(self, sample: Matrices) -> None:
        """Fit the offsets and units of a trained model's outputs to new data."""

    def forward(self, batch: Matrices) -> Tensor:
        """``[K, B]``, the forms."""
        return batch.forms_of(*self.entries(batch))

    def listed(self, batch: Matrices) -> list[tuple[Tensor, Tensor]]:
        """For each matrix, the values and the pairs of every entry that need not be zero."""
        return batch.split(*self.entries(batch))

    def _set_scales(self, sample: Matrices, residual: Tensor, weight: Tensor | float = 1.0) -> None:
        """Choose entries whose random sum would be about as large as what is left to explain."""
        ends = gather_nd(sample.d.T, sample.pairs[..., None]).prod(1).T  # [K, P]
        powers = torch.stack([sample.d.pow(4).sum(), (2 * weight * ends).square().sum()])
        self.spread.copy_(_or_one(_rms(residual)))
        self.scale.copy_(2 * self.spread / _or_one(powers / residual.numel()).sqrt())

    def _refit_gain(self, sample: Matrices, offsets: Tensor) -> Tensor:
        """Fit the forms by a multiple of the network's and by ``[K, B, C]`` offsets' forms."""
        assert sample.forms is not None
        fit, _ = least_squares(torch.cat([self(sample)[..., None], offsets], -1), sample.forms)
        self.scale.mul_(_or_one(fit[0]))
        self.spread.copy_(_or_one(_rms(least_squares(offsets, sample.forms)[1])))
        return fit[1:]


class SymmetricRegressor(MatrixModel):
    """The general model: any features, a learned or zero diagonal, positive definite if asked.

    With ``dominant``, a diagonal entry exceeds the absolute sum of the rest of its row. With
    ``square``, the network gives a symmetric ``A``, and ``W`` is ``A A`` with a slightly larger
    diagonal. Either way the form costs time in proportion to the pairs.
    """

    offset: Tensor

    def __init__(
        self,
        node_features: int,
        pair_features: int,
        node_width: int,
        pair_width: int,
        *,
        diagonal: bool = True,
        positive_definite: Definite = "none",
    ) -> None:
        super().__init__()
        if positive_definite != "none" and not diagonal:
            raise ValueError("A positive definite matrix needs diagonal=True.")
        self.has_diagonal, self.positive_definite = diagonal, positive_definite
        self.node_input, self.pair_input = Standardize(node_features), Standardize(pair_features)
        self.network = PairNetwork(
            node_features, pair_features, node_width, pair_width, diagonal=diagonal
        )
        self.register_buffer("offset", torch.zeros(2))

    def entries(self, batch: Matrices) -> tuple[Tensor, Tensor]:
        if self.positive_definite != "square":
            return self._outputs(batch)
        found = [gather_nd(w, pairs).tensor_split([len(w)]) for w, pairs in self._squares(batch)]
        return torch.cat([on for on, _ in found]), torch.cat([off for _, off in found])

    def forward(self, batch: Matrices) -> Tensor:
        if self.positive_definite != "square":
            return super().forward(batch)
        on, off = self._outputs(batch)
        d = batch.d.T  # [N, K]
        across = off[:, None, None] * gather_nd(d, batch.pairs.flip(1)[..., None])  # [P, 2, K]
        product = on[:, None] * d + _row_sums(across, batch)  # A d
        terms = product.square() + self._lift(on, off, batch)[:, None] * d.square()
        return scatter(terms, batch.node_owner, 0, len(batch)).T

    def listed(self, batch: Matrices) -> list[tuple[Tensor, Tensor]]:
        if self.positive_definite != "square":
            return super().listed(batch)
        triangles = [
            (w, torch.triu_indices(*w.shape, device=w.device).T) for w, _ in self._squares(batch)
        ]
        return [(gather_nd(w, pairs), pairs) for w, pairs in triangles]

    def calibrate(self, sample: Matrices) -> None:
        assert sample.forms is not None
        self.node_input.fit(sample.nodes)
        self.pair_input.fit(sample.features)
        constants = self._constant_forms(sample)
        fit, residual = least_squares(constants, sample.forms)
        self._set_scales(sample, residual)
        if self.positive_definite == "none":
            self.offset.copy_(fit)
            return
        # Start from a multiple of the identity that gives forms of the right size.
        level = _or_one(_rms(sample.forms)) / _or_one(_rms(constants[..., 0]))
        level = level.sqrt() if self.positive_definite == "square" else level
        degree = max(2 * len(sample.pairs) / len(sample.nodes), 1)
        self.scale.copy_(level * level.new_tensor([1, degree**-0.5]))

    def recalibrate(self, sample: Matrices) -> None:
        if self.positive_definite == "none":
            self.offset.zero_()
            self.offset.copy_(self._refit_gain(sample, self._constant_forms(sample)))
            return
        assert sample.forms is not None
        gain = _or_one(_rms(sample.forms)) / _or_one(_rms(self(sample)))
        self.scale.mul_(gain.sqrt() if self.positive_definite == "square" else gain)
        self.spread.mul_(gain)

    def _outputs(self, batch: Matrices) -> tuple[Tensor, Tensor]:
        """The entries of ``W``, or of ``A`` for a square."""
        nodes, features = self.node_input(batch.nodes), self.pair_input(batch.features)
        on, off = self.network(nodes, features, batch.pairs)
        off = self.offset[1] + self.scale[1] * off[:, 0]
        if self.positive_definite == "dominant":
            rest = _row_sums(off.abs()[:, None].expand(-1, 2), batch)
            return (1 + _MARGIN) * rest + self.scale[0] * (softplus(on) + _MARGIN), off
        if self.positive_definite == "square":
            return self.scale[0] * (1 + on), off
        return self.offset[0] + self.scale[0] * on, off

    def _lift(self, on: Tensor, off: Tensor, batch: Matrices) -> Tensor:
        """``[N]``, what the diagonal of ``A A`` gains."""
        rest = _row_sums(off.square()[:, None].expand(-1, 2), batch)
        return _MARGIN * (on.square() + rest + self.scale[0].square())

    def _squares(self, batch: Matrices) -> Iterator[tuple[Tensor, Tensor]]:
        """Each dense ``W``, and the pairs that were given for it."""
        on, off = self._outputs(batch)
        lifts = self._lift(on, off, batch).split(batch.sizes.tolist())
        for (values, pairs), lift in zip(batch.split(on, off), lifts, strict=True):
            root = symmetric_from_pairs(values, pairs, len(lift))
            yield root @ root + torch.diag(lift), pairs

    def _constant_forms(self, sample: Matrices) -> Tensor:
        """``[K, B, 2]``, the forms of a diagonal of ones, and of ones at all the pairs."""
        on, off = sample.d.new_ones(len(sample.nodes)), sample.d.new_ones(len(sample.pairs))
        forms = sample.forms_of(self.has_diagonal * on, 0 * off), sample.forms_of(0 * on, off)
        return torch.stack(forms, -1)


class Standardize(nn.Module):
    """Gives each feature zero mean and unit variance on the data that it was fitted to."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("deviation", torch.ones(features))

    def fit(self, x: Tensor) -> None:
        if x.numel():
            self.mean.copy_(x.double().mean(0))
            self.deviation.copy_(_or_one(x.double().std(0, correction=0)))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation


def least_squares(design: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The shortest best fit ``[C]`` of ``target [...]`` by ``design [..., C]``, and the rest."""
    x, y = design.flatten(0, -2).double(), target.reshape(-1, 1).double()
    norms = _or_one(x.norm(dim=0))
    fit = torch.linalg.lstsq(x / norms, y, rcond=1e-6, driver="gelsd").solution[:, 0] / norms
    return fit.float(), (y[:, 0] - x @ fit).float().view_as(target)


def _row_sums(values: Tensor, batch: Matrices) -> Tensor:
    """Add ``[P, 2, ...]`` into the two nodes of each pair: ``[N, ...]``."""
    return scatter(values.flatten(0, 1), batch.pairs.flatten(), 0, len(batch.nodes))


def _rms(x: Tensor) -> Tensor:
    return x.double().square().mean().sqrt().float()


def _or_one(x: Tensor) -> Tensor:
    return x.masked_fill(x == 0, 1)
