"""Molecules as matrices: the pairs within a cutoff, and what surrounds each atom."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from scatterzoo.core.errors import UserError
from scatterzoo.core.radial import fade, gaussians
from scatterzoo.data.matrices.ragged import Matrices
from scatterzoo.data.matrices.xyz import Molecule
from scatterzoo.layers import scatter, scatter_nd

_CLOSEST = 0.3  # angstrom; no bond is half as short
_RADIAL = 16  # shells in which each element's neighbours are counted
_SHELLS, _ORDERS = 3, 4  # of the angular terms
_CHANNELS = 6  # More elements are mixed into this many, to bound the angular terms.
_CHUNK = 2000  # atoms at a time


@dataclass(frozen=True)
class Geometry:
    """How molecules are described. Nothing in it changes under rotation, shift or relabelling.

    A pair's one feature is its distance. A node's features are its element, one-hot, and then with
    ``surroundings`` a histogram of its neighbours' distances and of the angles between them.
    """

    elements: tuple[str, ...]
    cutoff: float
    surroundings: bool

    @property
    def descriptors(self) -> int:
        """The number of features of a node after its element."""
        channels = _SHELLS * min(len(self.elements), _CHANNELS)
        count = _RADIAL * len(self.elements) + _ORDERS * channels * (channels + 1) // 2
        return count if self.surroundings else 0

    def matrices(self, molecules: Sequence[Molecule], target: str | None = None) -> Matrices:
        """With ``d`` all ones, and the property ``target`` as the true form."""
        forms = None if target is None else torch.tensor([[m.number(target) for m in molecules]])
        species = torch.tensor([number for m in molecules for number in self.species(m)])
        sizes = torch.tensor([len(m.symbols) for m in molecules])
        local = [self._pairs(m) for m in molecules]
        counts = torch.tensor([len(pairs) for pairs in local])
        starts = (sizes.cumsum(0) - sizes).repeat_interleave(counts)
        pairs = torch.tensor(np.concatenate(local)) + starts[:, None]
        positions = torch.tensor(np.concatenate([m.positions for m in molecules]))
        vectors = (positions[pairs[:, 1]] - positions[pairs[:, 0]]).float()
        nodes = torch.empty(len(species), len(self.elements) + self.descriptors)
        nodes[:, : len(self.elements)] = one_hot(species, len(self.elements))
        if self.surroundings:
            self._describe(nodes[:, len(self.elements) :], species, pairs, vectors)
        return Matrices(
            names=np.array([m.name for m in molecules], dtype=object),
            sizes=sizes,
            counts=counts,
            nodes=nodes,
            pairs=pairs,
            features=vectors.norm(dim=1, keepdim=True),
            d=torch.ones(1, len(species)),
            forms=forms,
            labels=np.array([f"{s}{k}" for m in molecules for k, s in enumerate(m.symbols, 1)]),
        )

    def species(self, molecule: Molecule) -> list[int]:
        """Each atom's position among the elements."""
        if unknown := sorted(set(molecule.symbols) - set(self.elements)):
            raise UserError(
                f"{molecule.where} contains {', '.join(unknown)}, but the model knows only "
                f"{', '.join(self.elements)}. Train one on molecules with these elements."
            )
        return [self.elements.index(symbol) for symbol in molecule.symbols]

    def _pairs(self, molecule: Molecule) -> np.ndarray:
        from scipy.spatial import cKDTree

        if molecule.cell is not None and self._meets_its_image(molecule):
            raise UserError(
                f"{molecule.where} is periodic, and only isolated molecules are supported. If the "
                'box means nothing, write pbc="F F F" on its comment line.'
            )
        tree = cKDTree(molecule.positions)
        if len(touching := tree.query_pairs(_CLOSEST, output_type="ndarray")):
            i, j = touching[0] + 1
            raise UserError(
                f"{molecule.where}: atoms {i} and {j} are under {_CLOSEST} apart. Positions must "
                "be in angstrom, with each atom listed once."
            )
        return tree.query_pairs(self.cutoff, output_type="ndarray").astype(np.int64)

    def _meets_its_image(self, molecule: Molecule) -> bool:
        from ase.neighborlist import primitive_neighbor_list

        assert molecule.cell is not None
        cell, repeats = molecule.cell
        return primitive_neighbor_list("S", repeats, cell, molecule.positions, self.cutoff).any()

    def _describe(self, out: Tensor, species: Tensor, pairs: Tensor, vectors: Tensor) -> None:
        centre, order = pairs.T.flatten().sort(stable=True)  # each pair, seen from both its ends
        other = species[pairs.flip(1).T.flatten()[order]]
        vectors = torch.cat([vectors, -vectors])[order]
        bounds = torch.searchsorted(centre, torch.arange(0, len(out) + _CHUNK, _CHUNK)).tolist()
        for k, rows in enumerate(out.split(_CHUNK)):
            span = slice(bounds[k], bounds[k + 1])
            seen = centre[span] - k * _CHUNK, other[span], vectors[span], len(rows)
            rows.copy_(torch.cat([self._radial(*seen), *self._angular(*seen)], 1))

    def _radial(self, centre: Tensor, other: Tensor, vectors: Tensor, atoms: int) -> Tensor:
        distance, kinds = vectors.norm(dim=1), len(self.elements)
        shells = (
            gaussians(distance, _RADIAL, 0.8, self.cutoff) * fade(distance, self.cutoff)[:, None]
        )
        return scatter(shells, centre * kinds + other, 0, atoms * kinds).view(atoms, -1)

    def _angular(self, centre: Tensor, other: Tensor, vectors: Tensor, atoms: int) -> list[Tensor]:
        """For each order ``l``, the sum over two neighbours of ``g_j g_k' cos(l * angle)``."""
        reach, kinds = 0.8 * self.cutoff, len(self.elements)
        near = vectors.norm(dim=1) < reach
        centre, other, vectors = centre[near], other[near], vectors[near]
        distance = vectors.norm(dim=1)
        code = torch.eye(kinds)
        if kinds > _CHANNELS:
            code = torch.cos(
                math.pi / kinds * (torch.arange(kinds)[:, None] + 0.5) * torch.arange(_CHANNELS)
            )
        shells = gaussians(distance, _SHELLS, 1.0, 0.75 * reach) * fade(distance, reach)[:, None]
        weights = (code[other][:, :, None] * shells[:, None]).flatten(1)  # [neighbours, C]

        rank = torch.arange(len(centre)) - torch.searchsorted(centre, centre)
        most = int(rank.max()) + 1 if len(rank) else 1
        rows = torch.cat([vectors / distance[:, None], weights], 1)
        padded = scatter_nd(torch.stack([centre, rank], 1), rows, (atoms, most, rows.shape[1]))
        unit, g = padded[..., :3].contiguous(), padded[..., 3:].contiguous()  # [atoms, most, 3 | C]
        cosine, apart = unit @ unit.mT, 1 - torch.eye(most)
        waves = [apart, cosine * apart]
        while len(waves) < _ORDERS:  # Chebyshev's recurrence
            waves.append(2 * cosine * waves[-1] - waves[-2])
        i, j = torch.triu_indices(g.shape[-1], g.shape[-1])
        return [(g.mT @ (wave @ g)).flatten(1)[:, i * g.shape[-1] + j] for wave in waves]
