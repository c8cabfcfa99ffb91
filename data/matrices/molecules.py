"""Molecules and their energies: QM7, or a user's own."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from scatterzoo.core.data import Split
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count
from scatterzoo.data.matrices import memory
from scatterzoo.data.matrices.geometry import Geometry
from scatterzoo.data.matrices.qm7 import qm7_file
from scatterzoo.data.matrices.ragged import Matrices
from scatterzoo.data.matrices.splits import SplitFiles
from scatterzoo.data.matrices.xyz import MAX_ATOMS, Molecule, read_molecules


class Molecules(SplitFiles):
    """Each molecule is a matrix with its atoms on the diagonal. No ``train`` data means QM7.

    Args:
        target: The property to learn, from each comment line of an extended XYZ file.
        elements: The symbols that the model will know. None: those of ``train``.
        cutoff: Atoms further apart than this, in angstrom, form no pair.
        surroundings: If False, the network sees only a pair's elements and distance.
        max_atoms: The most atoms in a molecule.
    """

    kind = "molecules"

    def __init__(
        self,
        *,
        target: str = "energy",
        elements: list[str] | None = None,
        cutoff: Annotated[float, Field(ge=2, le=20)] = 4.5,
        surroundings: bool = True,
        max_atoms: Count = MAX_ATOMS,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.target, self.elements, self.max_atoms = target, elements, max_atoms
        self.cutoff, self.surroundings = cutoff, surroundings

    def learn_metadata(self) -> dict[str, Any]:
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

    def use_metadata(self, metadata: dict[str, Any]) -> None:
        if "elements" not in metadata:
            raise UserError("This model was not trained on molecules. Choose its own data.")
        super().use_metadata(metadata)

    def read_apart(self, split: Split) -> Matrices:
        return self._matrices(self._read(split))

    def read_part(self, split: Split) -> Matrices:
        members = self.members([molecule.name for molecule in self._whole], split)
        return self._matrices([self._whole[k] for k in members])

    @cached_property
    def _whole(self) -> list[Molecule]:
        return self._read("train")

    def _read(self, split: Split) -> list[Molecule]:
        if split in self.examples_in_memory:
            examples = memory.listed(self.examples_in_memory[split], split)
            return memory.as_labelled_molecules(examples, self.target, self.max_atoms)
        path = self.files[split] or qm7_file(self.data_dir, self.cache_dir)
        return read_molecules(path, self.max_atoms, "data.max_atoms")

    def _unit(self, molecule: Molecule) -> str:
        return str(molecule.properties.get(f"{self.target.lower()}_unit", ""))

    def _matrices(self, molecules: Sequence[Molecule]) -> Matrices:
        metadata = self.model_metadata
        for molecule in molecules:
            unit = self._unit(molecule)
            if unit and metadata["unit"] and unit.lower() != metadata["unit"].lower():
                raise UserError(
                    f"{molecule.where} is in {unit}, but the model works in {metadata['unit']}. "
                    "Convert its energy."
                )
        geometry = Geometry(
            tuple(metadata["elements"]), metadata["cutoff"], metadata["surroundings"]
        )
        return geometry.matrices(molecules, self.target)
