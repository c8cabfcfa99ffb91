"""The task of predicting molecules' energies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field
from torch import Tensor

from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count
from scatterzoo.core.task import Task
from scatterzoo.data.matrices.geometry import Geometry
from scatterzoo.data.matrices.ragged import Matrices, chunks
from scatterzoo.data.matrices.xyz import Molecule, as_molecules, read_molecules
from scatterzoo.models.symmetric import figures
from scatterzoo.models.symmetric.atoms import EnergyNetwork
from scatterzoo.models.symmetric.baselines import Ridge, distance_design, element_pairs
from scatterzoo.models.symmetric.predictions import Prediction, write_predictions
from scatterzoo.models.symmetric.task import FormTask

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_ATOMS = 100_000
_MOST_RIDGE_FEATURES = 4000  # Beyond this, the baseline would take longer than the network.
_PREDICT_ATOMS = 10_000  # are described at a time


class EnergyTask(FormTask):
    """A molecule's energy as the sum of its matrix. The baseline is ridge on pair distances."""

    kind = "symmetric_energy"
    architecture = ("node_width", "pair_width", "basis", "components")
    model: EnergyNetwork

    def __init__(
        self,
        *,
        node_width: Count,
        pair_width: Count,
        basis: Annotated[int, Field(ge=2)],
        components: Count,
        elements: list[str],
        cutoff: float,
        surroundings: bool,
        unit: str,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.geometry, self.unit = Geometry(tuple(elements), cutoff, surroundings), unit
        self.model = EnergyNetwork(self.geometry, node_width, pair_width, basis, components)
        features = len(elements) + basis * len(elements) * (len(elements) + 1) // 2
        self.baseline = Ridge(features, rescale=False) if features <= _MOST_RIDGE_FEATURES else None

    def inherit(self, source: Task) -> list[str]:
        assert isinstance(source, EnergyTask)
        if (theirs := source.geometry) != self.geometry:
            raise UserError(
                "The trained model describes molecules differently. Add "
                f"'data.elements=[{','.join(theirs.elements)}]' data.cutoff={theirs.cutoff} "
                f"data.surroundings={str(theirs.surroundings).lower()}. For other elements, train "
                "without init_from."
            )
        return super().inherit(source)

    def design(self, batch: Matrices) -> Tensor:
        return distance_design(batch, self.model)

    def curves(self, batch: Matrices, entries: Tensor) -> Figure:
        symbols = self.geometry.elements
        kinds, slot, counts = element_pairs(batch, len(symbols)).unique(
            dim=0, return_inverse=True, return_counts=True
        )
        curves = {}
        for k in counts.argsort(descending=True, stable=True).tolist():
            label = "-".join(symbols[e] for e in kinds[k].flip(0)) + " distance, Å"
            distance, energy = batch.features[slot == k, 0], 2 * entries[slot == k]
            curves[label] = figures.Points(distance.numpy(), energy.numpy())
        return figures.curve_figure(curves, f"pair energy {self.unit}".strip())

    def predict(self, inputs: Any) -> list[Prediction]:
        """For an ``ase.Atoms``, a dict of ``symbols`` and ``positions``, or a list of those.

        Each prediction's ``form`` is the energy, in ``self.unit``.
        """
        return list(self._predict(as_molecules(inputs)))

    def predict_file(
        self, input: str, output: str | None, *, entries: bool = True, max_atoms: Count = _MAX_ATOMS
    ) -> None:
        molecules = read_molecules(input, max_atoms, "max_atoms")
        write_predictions(output, self._predict(molecules), ["energy"], entries)

    def _predict(self, molecules: Sequence[Molecule]) -> Iterator[Prediction]:
        for molecule in molecules:  # Refuse before the first line is written.
            self.geometry.species(molecule)
        for ids in chunks([len(m.symbols) for m in molecules], _PREDICT_ATOMS):
            yield from self.predictions(self.geometry.matrices([molecules[k] for k in ids]))
