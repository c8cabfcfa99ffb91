"""Molecules and their energies: QM7, or a user's own."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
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
from scatterzoo.data.matrices.units import same_unit
from scatterzoo.data.matrices.xyz import MAX_ATOMS, Molecule, is_xyz_name, read_molecules

Cutoff = Annotated[float, Field(ge=2, le=20)]


class MoleculeFiles(SplitFiles):
    """Each molecule is a matrix with its atoms on the diagonal.

    Args:
        elements: The symbols that the model will know. None: those of ``train``.
        encoding: That of the files. None: worked out from each.
        max_atoms: The most atoms in a molecule.
    """

    target: str | None

    def __init__(
        self,
        *,
        elements: list[str] | None = None,
        encoding: str | None = None,
        max_atoms: Count = MAX_ATOMS,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.elements, self.encoding, self.max_atoms = elements, encoding, max_atoms

    def reads_in_folder(self, path: Path) -> bool:
        return is_xyz_name(path)

    def read_apart(self, split: Split) -> Matrices:
        return self._matrices(self._read(split))

    def read_part(self, split: Split) -> Matrices:
        return self._matrices(self._part(split))

    @abstractmethod
    def _usual_file(self) -> Path:
        """What to train on if no data is given."""

    @abstractmethod
    def _matrices(self, molecules: Sequence[Molecule]) -> Matrices:
        """The molecules as the model takes them, with their true values."""

    @cached_property
    def _whole(self) -> list[Molecule]:
        return self._read("train")

    def _part(self, split: Split) -> list[Molecule]:
        return [self._whole[k] for k in self.members([m.name for m in self._whole], split)]

    def _read(self, split: Split) -> list[Molecule]:
        if split in self.examples_in_memory:
            examples = memory.listed(self.examples_in_memory[split], split)
            return memory.as_labelled_molecules(examples, self.target or "energy", self.max_atoms)
        return self._read_file(self.files[split] or self._usual_file())

    def _read_file(self, path: Path) -> list[Molecule]:
        return read_molecules(path, self.max_atoms, "data.max_atoms", self.encoding)

    def _learn_elements(self) -> list[str]:
        from ase.data import atomic_numbers

        elements = set(self.elements or (s for molecule in self._whole for s in molecule.symbols))
        if unknown := sorted(elements - set(atomic_numbers)):
            raise UserError(f"data.elements must be symbols such as H or Cl, not {unknown[0]!r}.")
        return sorted(elements, key=atomic_numbers.__getitem__)

    def _unit(self, molecule: Molecule) -> str:
        return str(molecule.properties.get(f"{(self.target or 'energy').lower()}_unit", ""))

    def _check_units(self, molecules: Sequence[Molecule]) -> None:
        ours = self.model_metadata["unit"]
        for molecule in molecules:
            if ours and (unit := self._unit(molecule)) and not same_unit(unit, ours):
                raise UserError(
                    f"{molecule.where} is in {unit}, but the model works in {ours}. "
                    "Convert its energy."
                )


class Molecules(MoleculeFiles):
    """Molecules with a fixed description, and their energies. No ``train`` data means QM7.

    Args:
        target: The property to learn, from each comment line of an extended XYZ file.
        cutoff: Atoms further apart than this, in angstrom, form no pair.
        surroundings: If False, the network sees only a pair's elements and distance.
    """

    kind = "molecules"

    def __init__(
        self,
        *,
        target: str = "energy",
        cutoff: Cutoff = 4.5,
        surroundings: bool = True,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.target, self.cutoff, self.surroundings = target, cutoff, surroundings
        self._unused_forces: set[str] = set()

    def learn_metadata(self) -> dict[str, Any]:
        return {
            "elements": self._learn_elements(),
            "cutoff": self.cutoff,
            "surroundings": self.surroundings,
            "unit": self._unit(self._whole[0]),
        }

    def use_metadata(self, metadata: dict[str, Any]) -> None:
        if "surroundings" not in metadata:
            raise UserError("This model was not trained on data=molecules. Choose its own data.")
        super().use_metadata(metadata)

    def notes(self) -> list[str]:
        if not self._unused_forces:
            return super().notes()
        return [
            f"The molecules have forces or other vectors ({', '.join(sorted(self._unused_forces))})"
            ", which this model does not use. To learn forces, train experiment=symmetric_forces.",
            *super().notes(),
        ]

    def _read_file(self, path: Path) -> list[Molecule]:
        molecules = super()._read_file(path)
        for molecule in molecules:  # In the file's order, so that an error names the first.
            molecule.number(self.target or "energy")
        return molecules

    def _usual_file(self) -> Path:
        return qm7_file(self.data_dir, self.cache_dir)

    def _matrices(self, molecules: Sequence[Molecule]) -> Matrices:
        metadata = self.model_metadata
        self._check_units(molecules)
        self._unused_forces.update(key for m in molecules for key in m.vector_keys())
        geometry = Geometry(
            tuple(metadata["elements"]), metadata["cutoff"], metadata["surroundings"]
        )
        return geometry.matrices(molecules, self.target)
