"""Molecules and their energies: QM7, or a user's extended XYZ files."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from scatterzoo.core.data import Split
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count
from scatterzoo.data.matrices.geometry import Geometry
from scatterzoo.data.matrices.qm7 import qm7_file
from scatterzoo.data.matrices.ragged import Matrices
from scatterzoo.data.matrices.splits import SplitFiles
from scatterzoo.data.matrices.xyz import Molecule, read_molecules


class Molecules(SplitFiles):
    """Each molecule is a matrix with its atoms on the diagonal. No ``train`` file means QM7."""

    kind = "molecules"

    def __init__(
        self,
        *,
        target: str,
        elements: list[str] | None,
        cutoff: Annotated[float, Field(ge=2, le=20)],
        surroundings: bool,
        max_atoms: Count,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.target, self.elements, self.max_atoms = target, elements, max_atoms
        self.cutoff, self.surroundings = cutoff, surroundings

    def learn_facts(self) -> dict[str, Any]:
        from ase.data import atomic_numbers

        elements = set(self.elements or (s for molecule in self._whole for s in molecule.symbols))
        if unknown := sorted(elements - set(atomic_numbers)):
            raise UserError(f"data.elements must be symbols such as H or Cl, not {unknown[0]!r}.")
        return {
            "elements": sorted(elements, key=atomic_numbers.__getitem__),
            "cutoff": self.cutoff,
            "surroundings": self.surroundings,
            "unit": self._unit(self._whole[0]),
        }

    def use_facts(self, facts: dict[str, Any]) -> None:
        if "elements" not in facts:
            raise UserError("This model was not trained on molecules. Choose its own data.")
        super().use_facts(facts)

    def read_file(self, path: Path) -> Matrices:
        return self._matrices(read_molecules(path, self.max_atoms, "data.max_atoms"))

    def read_part(self, split: Split) -> Matrices:
        members = self.members([molecule.name for molecule in self._whole], split)
        return self._matrices([self._whole[k] for k in members])

    @cached_property
    def _whole(self) -> list[Molecule]:
        path = self.train or qm7_file(self.data_dir, self.cache_dir)
        return read_molecules(path, self.max_atoms, "data.max_atoms")

    def _unit(self, molecule: Molecule) -> str:
        return str(molecule.properties.get(f"{self.target.lower()}_unit", ""))

    def _matrices(self, molecules: Sequence[Molecule]) -> Matrices:
        facts = self.facts
        for molecule in molecules:
            unit = self._unit(molecule)
            if unit and facts["unit"] and unit.lower() != facts["unit"].lower():
                raise UserError(
                    f"{molecule.where} is in {unit}, but the model works in {facts['unit']}. "
                    "Convert its energy."
                )
        geometry = Geometry(tuple(facts["elements"]), facts["cutoff"], facts["surroundings"])
        return geometry.matrices(molecules, self.target)
