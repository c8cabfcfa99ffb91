"""A molecule's energy as ``d'Wd``, with ``d`` all ones and the atoms on the diagonal."""

import torch
from torch import Tensor, nn

from scatterzoo.data.matrices.geometry import Geometry, fade, gaussians
from scatterzoo.data.matrices.ragged import Matrices
from scatterzoo.layers import scatter
from scatterzoo.models.symmetric.network import MatrixModel, PairNetwork, least_squares

_SHORTEST_BOND = 0.7  # angstrom, about that of hydrogen
_WHITENED_ATOMS = 30_000


class EnergyNetwork(MatrixModel):
    """``w_ii`` is the energy of an atom's element, and ``2 w_ij`` that of a pair.

    Only the pairs see an atom's surroundings: a diagonal that saw them would explain everything
    alone, and leave the pairs empty.

    The descriptors of an atom's surroundings are many and alike. They are reduced to their main
    ``components``, with the variances evened out half way, which makes the fit converge quickly.
    """

    reference: Tensor
    centre: Tensor
    projection: Tensor

    def __init__(
        self, geometry: Geometry, node_width: int, pair_width: int, basis: int, components: int
    ) -> None:
        super().__init__()
        self.geometry, self.basis, self.kinds = geometry, basis, len(geometry.elements)
        components = min(components, geometry.descriptors)
        nodes = self.kinds + components
        self.network = PairNetwork(nodes, basis, node_width, pair_width, diagonal=False)
        self.shift = nn.Parameter(torch.zeros(self.kinds))  # learned on top of the reference
        self.register_buffer("reference", torch.zeros(self.kinds))  # fitted to the atom counts
        self.register_buffer("centre", torch.zeros(components))
        self.register_buffer("projection", torch.zeros(geometry.descriptors, components))

    def entries(self, batch: Matrices) -> tuple[Tensor, Tensor]:
        element, descriptors = batch.nodes[:, : self.kinds], batch.nodes[:, self.kinds :]
        nodes = torch.cat([2 * element, descriptors @ self.projection - self.centre], 1)
        bumps, weight = self.distances(batch)
        _, off = self.network(nodes, 2 * bumps, batch.pairs)
        on = (element * (self.reference + self.scale[0] * self.shift)).sum(1)
        return on, self.scale[1] * weight * off[:, 0]

    def distances(self, batch: Matrices) -> tuple[Tensor, Tensor]:
        """Each pair's distance as ``[P, basis]`` bumps, and its weight ``[P]``."""
        distance, cutoff = batch.features[:, 0], self.geometry.cutoff
        return gaussians(distance, self.basis, _SHORTEST_BOND, cutoff), fade(distance, cutoff)

    def composition(self, batch: Matrices) -> Tensor:
        """``[1, B, elements]``, the atoms of each element."""
        return scatter(batch.nodes[:, : self.kinds], batch.node_owner, 0, len(batch))[None]

    def calibrate(self, sample: Matrices) -> None:
        assert sample.forms is not None
        fit, residual = least_squares(self.composition(sample), sample.forms)
        self.reference.copy_(fit)
        self._set_scales(sample, residual, fade(sample.features[:, 0], self.geometry.cutoff))
        if self.geometry.surroundings:
            self._whiten(sample.nodes[:: len(sample.nodes) // _WHITENED_ATOMS + 1, self.kinds :])

    def recalibrate(self, sample: Matrices) -> None:
        self.reference.zero_()
        self.reference.copy_(self._refit_gain(sample, self.composition(sample)))

    def _whiten(self, descriptors: Tensor) -> None:
        mean, deviation = descriptors.mean(0), descriptors.std(0, correction=0)
        deviation = deviation + 0.05 * deviation.max() + 1e-6  # Rare features are not blown up.
        x = (descriptors - mean) / deviation
        variances, axes = torch.linalg.eigh((x.T @ x).double() / len(x))
        variances, axes = variances[-len(self.centre) :], axes[:, -len(self.centre) :]
        variances = variances.clamp(min=1e-4)
        self.projection.copy_(axes / (variances * variances.mean()) ** 0.25 / deviation[:, None])
        self.centre.copy_(mean @ self.projection)
