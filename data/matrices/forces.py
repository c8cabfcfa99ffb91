"""Molecules and periodic cells with their energies and forces: acetylacetone, or a user's own."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from scatterzoo.core.data import Split
from scatterzoo.core.download import fetch_file
from scatterzoo.core.errors import UserError
from scatterzoo.data.matrices.molecules import Cutoff, MoleculeFiles
from scatterzoo.data.matrices.neighbours import pair_vectors, species_of
from scatterzoo.data.matrices.ragged import Matrices
from scatterzoo.data.matrices.units import Units, in_angstrom, same_unit
from scatterzoo.data.matrices.xyz import LENGTH_UNIT, Molecule

HOT = "acetylacetone at 600 K:"
"""Starts the names of the test geometries that are scored apart."""

_URL = (
    "https://raw.githubusercontent.com/davkovacs/BOTNet-datasets/"
    "29e6d467317e4b5967b7ea5cbee54de953fa0d45/dataset_acac"
)
_SHA256 = {
    "train_300K.xyz": "8f5706d6902360555a5be59395612d2afc3489a75688388a58e7275fdad68af3",
    "test_MD_300K.xyz": "2291f3186a3cc6a5e05e92952c84a9237ca53f862d78fd3316a769360719ec43",
    "test_MD_600K.xyz": "d5a5bba154ec43f915eb7529f86ec3af60e6f911743859daba030181a0378ff7",
}


class ForceFiles(MoleculeFiles):
    """Forces are learned from the molecules that have them. No ``train`` data means acetylacetone.

    A batch's ``forms`` are the energies less the atoms' references, taken off in float64.

    Args:
        target: The energy's name. None: the one that goes with the forces' name, as ``REF_energy``
            does with ``REF_forces``, or else ``energy``.
        forces: The forces' name. None: the one with ``force`` or ``grad`` in it. False: use none.
            Values with ``grad`` in their name are gradients, and change sign.
        cutoff: Atoms further apart than this, in angstrom, form no pair.
        energy_unit: Such as ``kcal/mol``. None: the file's ``energy_unit=``, if it has one.
        length_unit: That of the positions and cells: ``angstrom``, ``bohr`` or ``nm``.
        force_unit: Such as ``hartree/bohr``. None: that of energy over that of length.
    """

    kind = "forces"

    def __init__(
        self,
        *,
        target: str | None = None,
        forces: str | Literal[False] | None = None,
        cutoff: Cutoff = 5.0,
        energy_unit: str | None = None,
        length_unit: str = "angstrom",
        force_unit: str | None = None,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.target, self.forces, self.cutoff = target, forces, cutoff
        self.units = Units(energy_unit or "", length_unit, force_unit or "")
        self.units.check()
        self._used: set[tuple[str, str | None]] = set()
        self._lone_atoms = 0

    def learn_metadata(self) -> dict[str, Any]:
        elements, molecules = self._learn_elements(), self._part("train")
        counts = _composition(molecules, elements)
        energies = [m.number(self._keys(m)[0]) for m in molecules]
        unit = self.units.energy or ("eV" if self._is_acetylacetone else self._unit(self._whole[0]))
        if not unit and self.units.force:
            raise UserError("data.force_unit needs data.energy_unit too. Set both.")
        _check_lengths(self._whole[0], self.units.length)
        return {
            "elements": elements,
            "references": np.linalg.lstsq(counts, energies, rcond=1e-9)[0].tolist(),
            "cutoff": self.cutoff,
            "unit": unit,
            "length_unit": self.units.length,
            "force_unit": self.units.force,
        }

    def use_metadata(self, metadata: dict[str, Any]) -> None:
        if "references" not in metadata:
            raise UserError("This model was not trained on data=forces. Choose its own data.")
        theirs = _units_of(metadata)
        for name, given, trained in zip(Units._fields, self.units, theirs, strict=True):
            if given and not same_unit(given, trained):
                raise UserError(
                    f"data.{name}_unit is {given}, but the model was trained with "
                    f"{trained or 'none'}. Give data in the units of its training."
                )
        super().use_metadata(metadata)

    def notes(self) -> list[str]:
        notes = []
        for energy, forces in sorted(self._used, key=str):
            rest = f"and forces from {forces!r}" if forces else "with no forces for some or all"
            sign = ", negated" if "grad" in (forces or "") else ""
            notes.append(f"Energies are read from {energy!r}, {rest}{sign}.")
        if self._used:
            notes.append(_units_of(self.model_metadata).describe())
        if self._lone_atoms:
            notes.append("Lone atoms marked config_type=IsolatedAtom are left out.")
        if self._used and not self.model_metadata["unit"]:
            notes.append(
                "The energies name no unit, so the ASE calculator will take them for eV. For any "
                "other, set data.energy_unit."
            )
        return notes + super().notes()

    @property
    def _is_acetylacetone(self) -> bool:
        return not self.files["train"] and "train" not in self.examples_in_memory

    def _is_apart(self, split: Split) -> bool:
        return super()._is_apart(split) or (split == "test" and self._is_acetylacetone)

    def _usual_file(self, name: str = "train_300K.xyz") -> Path:
        source = {"url": f"{_URL}/{name}", "sha256": _SHA256[name]}
        return fetch_file(
            f"acac/{name}", **source, data_dir=self.data_dir, cache_dir=self.cache_dir
        )

    def _read(self, split: Split) -> list[Molecule]:
        if split == "test" and not super()._is_apart(split):
            warm, hot = (self._read_file(self._usual_file(f"test_MD_{t}K.xyz")) for t in (300, 600))
            return warm + [m._replace(name=HOT + m.name) for m in hot]
        found = super()._read(split)
        kept = [m for m in found if str(m.properties.get("config_type")) != "IsolatedAtom"] or found
        self._lone_atoms += len(found) - len(kept)
        for molecule in kept:  # In the file's order, so that an error names the first.
            molecule.number(self._keys(molecule)[0])
        return kept

    def _matrices(self, molecules: Sequence[Molecule]) -> Matrices:
        self._check_units(molecules)
        metadata, keys = self.model_metadata, [self._keys(m) for m in molecules]
        units, fix = _units_of(metadata), "Convert it, or train with that as data.{}_unit."
        for molecule, (_, key) in zip(molecules, keys, strict=True):
            molecule.check_unit(LENGTH_UNIT, units.length, fix.format("length"))
            if key:
                stated = f"(forces?|{re.escape(key)})_units?"
                molecule.check_unit(stated, units.force_name, fix.format("force"))
        self._used.update(keys)
        energies = np.array([m.number(key) for m, (key, _) in zip(molecules, keys, strict=True)])
        energies -= _composition(molecules, metadata["elements"]) @ metadata["references"]
        forces = np.concatenate([_forces(m, k) for m, (_, k) in zip(molecules, keys, strict=True)])
        scaled = [m.scaled(in_angstrom(units.length)) for m in molecules]
        return replace(
            pair_vectors(scaled, metadata["elements"], metadata["cutoff"], torch.float32),
            forms=torch.tensor(energies, dtype=torch.float32)[None],
            forces=torch.tensor(forces * units.force_size, dtype=torch.float32),
        )

    def _unit(self, molecule: Molecule) -> str:
        """``REF_energy_unit`` or the like, or else ``energy_unit``."""
        own, found = f"{self._keys(molecule)[0].lower()}_unit", molecule.properties
        return str(found.get(own, found.get("energy_unit", "")))

    def _keys(self, molecule: Molecule) -> tuple[str, str | None]:
        """The names of a molecule's energy, and of its forces if it has any."""
        forces = self._force_key(molecule)
        partner = re.sub("forces?|grad(ients?)?", "energy", forces or "")
        found = [key for key in molecule.properties if re.search("(^|_)energy($|_(?!unit))", key)]
        energy = partner if partner in found else found[0] if len(found) == 1 else "energy"
        return self.target or energy, forces

    def _force_key(self, molecule: Molecule) -> str | None:
        if self.forces is False:
            return None
        if self.forces and self.forces.lower() in molecule.properties:
            return self.forces.lower()
        found = [] if self.forces else molecule.force_keys()
        if len(found) == 1:
            return found[0]
        if others := found or molecule.vector_keys():
            lacks = f"no {self.forces}, but " if self.forces else ""
            raise UserError(
                f"{molecule.where} has {lacks}the vectors {', '.join(others)}. Name the forces "
                "with data.forces=NAME, or learn from energies alone with data.forces=false."
            )
        return None


def _units_of(metadata: dict[str, Any]) -> Units:
    return Units(metadata["unit"], metadata["length_unit"], metadata["force_unit"])


def _composition(molecules: Sequence[Molecule], elements: Sequence[str]) -> np.ndarray:
    counts = [np.bincount(species_of(m, elements), minlength=len(elements)) for m in molecules]
    return np.array(counts, float)


def _forces(molecule: Molecule, key: str | None) -> np.ndarray:
    if key is None:
        return np.full(molecule.positions.shape, np.nan)
    try:
        values = np.array(molecule.properties[key], float).reshape(molecule.positions.shape)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if not np.isfinite(values).all():
        raise UserError(f"{molecule.where}: {key} must be three finite numbers for each atom.")
    return -values if "grad" in key else values


def _check_lengths(molecule: Molecule, unit: str) -> None:
    """Hydrogen binds within 1.7 angstrom of any atom but a metal. In bohr, that is 1.8 or more."""
    from scipy.spatial import cKDTree

    light = {"H", "B", "C", "N", "O", "F", "Si", "P", "S", "Cl", "Br", "I"}
    if len(molecule.symbols) < 3 or molecule.cell is not None or set(molecule.symbols) - light:
        return
    positions = molecule.positions * in_angstrom(unit)
    shortest = cKDTree(positions).query(positions, 2)[0][:, 1].min()
    if "H" in molecule.symbols and shortest > 1.7:
        raise UserError(
            f"{molecule.where} has no two atoms within {shortest:.2f} angstrom, so its positions "
            "seem to be in another unit. Set data.length_unit=bohr, or convert them."
        )
