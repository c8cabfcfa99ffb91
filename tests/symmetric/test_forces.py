"""Forces: the potential's symmetries and derivatives, its data, its files and its calculator."""

import csv
import io
from dataclasses import replace

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.neighborlist import neighbor_list
from scipy.spatial.transform import Rotation
from scipy.special import eval_legendre

import scatterzoo
from scatterzoo.core.errors import UserError
from scatterzoo.data.matrices.forces import HOT, ForceFiles
from scatterzoo.data.matrices.molecules import Molecules
from scatterzoo.data.matrices.neighbours import pair_vectors
from scatterzoo.data.matrices.units import in_angstrom, in_ev
from scatterzoo.data.matrices.xyz import as_molecules
from scatterzoo.models.symmetric import force_metrics
from scatterzoo.models.symmetric.figures import distance_curves
from scatterzoo.models.symmetric.harmonics import Harmonics
from scatterzoo.models.symmetric.module import ForceTask
from scatterzoo.models.symmetric.soap import Soap
from tests.support import TINY

pytestmark = pytest.mark.filterwarnings("ignore:.*far from the training data")
FILE = TINY / "symmetric_forces.xyz"
TEXT = FILE.read_text()
REFERENCES = [-13.6, -1029.8, -2042.6]


def untrained(**settings):
    usual = {"unit": "eV", "length_unit": "angstrom", "force_unit": "", "references": REFERENCES}
    torch.manual_seed(0)
    return ForceTask(width=8, elements=["H", "C", "O"], cutoff=3.0, **usual | settings)


@pytest.fixture(scope="module")
def exact():
    return untrained().double()


def methanol():
    atoms = molecule("CH3OH")
    atoms.rattle(0.05)
    return atoms


def crystal(pbc=True):
    """So small and skewed that atoms meet their own images, and several of each other's."""
    cell = [[2.4, 0, 0], [1.1, 2.5, 0], [0.3, -0.6, 2.8]]
    return Atoms("COH", [[0, 0, 0], [1.2, 0.4, 0.5], [-3.0, 1.4, 4.4]], cell=cell, pbc=pbc)


def prepared(path, **settings):
    data = ForceFiles(train=path, **settings)
    torch.manual_seed(0)
    task = ForceTask(width=8, rounds=1, degree=1, **data.model_metadata)
    with torch.no_grad():
        task.prepare(data)
    return task, data


def test_harmonics_give_the_legendre_polynomials():
    harmonics = Harmonics(3).double()
    u, v = torch.nn.functional.normalize(torch.randn(2, 20, 3, dtype=torch.float64), dim=2)
    products = harmonics(u) * harmonics(v)
    for degree in range(4):
        ours = products[:, harmonics.degrees == degree].sum(1)
        np.testing.assert_allclose(ours, eval_legendre(degree, (u * v).sum(1).numpy()), atol=1e-12)


@pytest.mark.parametrize("make", [methanol, crystal])
def test_forces_match_finite_differences_and_sum_to_zero(exact, make):
    atoms = make()
    atoms.calc = exact.calculator()
    forces = atoms.get_forces()
    assert abs(forces).max() > 1e-2
    np.testing.assert_allclose(forces, calculate_numerical_forces(atoms, 1e-4), atol=1e-7)
    np.testing.assert_allclose(forces.sum(0), 0, atol=1e-14)
    if atoms.pbc.any():
        stress = calculate_numerical_stress(atoms, 1e-5)
        np.testing.assert_allclose(atoms.get_stress(), stress, atol=1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_forces_turn_with_the_molecule(exact, seed):
    atoms, order = methanol(), np.random.default_rng(seed).permutation(6)
    turn = (-1) ** seed * Rotation.random(random_state=seed).as_matrix()  # with a mirror
    moved = atoms[order]
    moved.positions = moved.positions @ turn.T + 100
    before, after = exact.predict([atoms, moved])
    assert after.energy == pytest.approx(before.energy, abs=1e-10)
    np.testing.assert_allclose(after.forces, before.forces.numpy()[order] @ turn.T, atol=1e-10)
    np.testing.assert_allclose(after.matrix, before.matrix[order][:, order], atol=1e-10)


def test_energy_and_force_fade_at_the_cutoff(exact):
    pairs = [Atoms("OHH", [[0, 0, 0], [-1, 0, 0], [x, 0, 0]]) for x in (3 - 1e-6, 3 + 1e-6)]
    inside, outside, lone = exact.predict([*pairs, Atoms("C")])
    assert len(inside.pairs) == len(outside.pairs) + 1
    assert inside.energy == pytest.approx(outside.energy, abs=1e-10)
    np.testing.assert_allclose(inside.forces, outside.forces, atol=1e-6)
    assert exact.predict(Atoms("C"))[0].energy == lone.energy == REFERENCES[1]
    assert not lone.forces.any()


@pytest.mark.parametrize("pbc", [True, (True, False, True), (True, False, False)], ids=str)
def test_doubling_a_cell_doubles_its_energy(exact, pbc):
    atoms = crystal(pbc)
    one, two = exact.predict([atoms, atoms.repeat((2, 1, 1))])
    assert two.energy == pytest.approx(2 * one.energy, abs=1e-9)
    assert float(one.matrix.sum()) == pytest.approx(one.energy, abs=1e-9)
    np.testing.assert_allclose(two.forces, one.forces.repeat(2, 1), atol=1e-10)
    batch = pair_vectors(as_molecules(atoms), ("H", "C", "O"), 3.0, torch.float64)
    ours = batch.features.norm(dim=1).repeat(2).sort().values
    np.testing.assert_allclose(ours, np.sort(neighbor_list("d", atoms, 3.0)))
    learned = exact.network(*batch.inputs).item()
    assert learned + sum(REFERENCES) == pytest.approx(one.energy, abs=1e-9)


def test_large_totals_keep_their_digits_in_float32(exact):
    atoms = crystal().repeat(3)
    atoms.translate([1e4, 0, 0])
    (single,), (double,) = untrained().predict(atoms), exact.predict(atoms)
    assert double.energy < -80_000
    assert single.energy == pytest.approx(double.energy, abs=1e-4)
    data = ForceFiles(train=FILE, test=FILE)
    task = untrained(references=[-13.6, 0, -2040.0])
    data.use_metadata(task.settings)
    true = [r["true"] for r in task.evaluation_step(data.matrices("test"), final=True)]
    np.testing.assert_allclose(
        true, [a.get_total_energy() for a in ase.io.read(FILE, ":")], 0, 1e-6
    )


def test_the_loss_has_true_second_derivatives():
    task, data = prepared(FILE)
    batch = data.matrices("val")
    task.double()
    wide = {name: getattr(batch, name).double() for name in ("nodes", "features", "d")}
    batch = replace(batch, **wide)
    task.loss(batch)["loss"].backward()
    for name, parameter in task.named_parameters():
        step, ends = 1e-6 * torch.randn_like(parameter), []
        for change in (step, -2 * step):
            parameter.data += change
            ends.append(task.loss(batch)["loss"].item())
        parameter.data += step
        expected = float((parameter.grad * step).sum())
        assert (ends[0] - ends[1]) / 2 == pytest.approx(expected, rel=1e-4, abs=1e-14), name


def test_metrics_match_numpy_and_the_hot_set_stands_apart():
    task, data = prepared(FILE, test=FILE)
    results = task.evaluation_step(data.matrices("test"), final=True)
    frames = ase.io.read(FILE, ":")
    pairs = list(zip(task.predict(frames), frames, strict=True))
    forces = np.concatenate([p.forces.numpy() - a.get_forces() for p, a in pairs])
    energies = np.array([p.energy - a.get_total_energy() for p, a in pairs])
    hot = [{**results[0], "name": HOT}]
    metrics = force_metrics.summary(results + hot, 1.0, task.units)
    assert metrics["force_rmse"] == pytest.approx(np.sqrt((forces**2).mean()), rel=1e-5)
    assert metrics["force_mae"] == pytest.approx(abs(forces).mean(), rel=1e-5)
    assert metrics["energy_mae"] == pytest.approx(abs(energies).mean(), rel=1e-4)
    assert metrics["600K/force_mae"] == pytest.approx(abs(forces[:3]).mean(), rel=1e-5)


NAMES = {
    "MACE": (TEXT.replace(":forces", ":REF_forces").replace("energy=", "energy=0 REF_energy="), 1),
    "force": (TEXT.replace(":forces", ":force").replace("energy=", "Energy="), 1),
    "prefix": (TEXT.replace("energy=", "dft_energy="), 1),
    "gradient": (TEXT.replace(":forces", ":gradients"), -1),
}


@pytest.mark.parametrize(("text", "sign"), NAMES.values(), ids=NAMES)
def test_forces_go_by_many_names(text, sign, tmp_path):
    (tmp_path / "m.xyz").write_text(text)
    ours, usual = (ForceFiles(train=path).matrices("train") for path in (tmp_path / "m.xyz", FILE))
    torch.testing.assert_close((sign * ours.forces, ours.forms), (usual.forces, usual.forms))


@pytest.mark.parametrize("kind", [Molecules, ForceFiles])
def test_held_out_molecules_are_counted_in_a_note(kind):
    data = kind(train=FILE, test=FILE, cutoff=2)
    assert (data.size("train"), data.size("val")) == (14, 2)
    assert "With no data.val, 2 of the 16 training examples" in data.notes()[-1]
    assert "data.test" not in " ".join(data.notes())


def test_forces_are_never_passed_over_in_silence(tmp_path):
    path, energy_only = tmp_path / "m.xyz", Molecules(train=FILE, test=FILE, cutoff=2)
    energy_only.size("test")
    assert "(forces)" in energy_only.notes()[0] and "symmetric_forces" in energy_only.notes()[0]
    path.write_text(TEXT.replace("Properties=species:S:1:pos:R:3:forces:R:3", ""))
    with pytest.raises(UserError, match="vectors extra. Name the forces with data.forces"):
        ForceFiles(train=path).size("train")
    named = ForceFiles(train=path, forces="extra").matrices("train")
    torch.testing.assert_close(named.forces, ForceFiles(train=FILE).matrices("train").forces)
    frames = ase.io.read(FILE, ":")
    frames[0].arrays["REF_forces"] = frames[0].positions
    ase.io.write(path, frames)
    with pytest.raises(UserError, match="molecule 1 has the vectors ref_forces, forces"):
        ForceFiles(train=path, test=path).size("test")
    with pytest.raises(UserError, match="has no froces"):
        ForceFiles(train=FILE, forces="froces").size("train")


def test_molecules_without_forces_teach_their_energies(tmp_path):
    frames = ase.io.read(FILE, ":")
    del frames[0].calc.results["forces"]
    ase.io.write(tmp_path / "m.xyz", frames)
    task, data = prepared(tmp_path / "m.xyz", test=tmp_path / "m.xyz")
    for ids in ([0], [0, 1]):
        batch = data.matrices("test").take(ids)
        task.loss(batch)["loss"].backward()
        assert all(p.grad.isfinite().all() for p in task.parameters())
        metrics = task.summarize(task.evaluation_step(batch, final=True))
        assert ("force_rmse" in metrics) == (len(ids) == 2) and metrics["objective"] > 0
    assert "no forces" in " ".join(data.notes())


@pytest.mark.parametrize(
    ("energy", "length", "force"),
    [("kcal/mol", "angstrom", None), ("Ha", "bohr", None), ("hartree", "A", "hartree/bohr")],
)
def test_other_units_give_the_same_model(energy, length, force, tmp_path):
    e = units.kcal / units.mol if energy == "kcal/mol" else units.Hartree
    r = units.Bohr if length == "bohr" else 1
    f = units.Hartree / units.Bohr if force else e / r
    assert (in_ev(energy), in_angstrom(length)) == pytest.approx((e, r))
    frames = ase.io.read(FILE, ":")
    for atoms in frames:
        atoms.info = {"energy": atoms.get_total_energy() / e}
        atoms.arrays["forces"], atoms.calc = atoms.get_forces() / f, None
        atoms.positions, atoms.cell = atoms.positions / r, atoms.cell / r
    ase.io.write(tmp_path / "m.xyz", frames)
    named = {"energy_unit": energy, "length_unit": length, "force_unit": force}
    (usual, data), (other, converted) = prepared(FILE), prepared(tmp_path / "m.xyz", **named)
    losses = usual.loss(data.matrices("val")), other.loss(converted.matrices("val"))
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    water = ase.io.read(FILE, 0)
    (expected,), (predicted,) = usual.predict(water), other.predict(frames[0])
    np.testing.assert_allclose(predicted.forces * f, expected.forces, atol=1e-4)
    np.testing.assert_allclose(other.calculator().get_forces(water), expected.forces, atol=1e-4)
    assert other.calculator().get_potential_energy(water) == pytest.approx(expected.energy, 1e-6)
    if length == "bohr":
        with pytest.raises(UserError, match="data.length_unit=bohr"):
            prepared(tmp_path / "m.xyz")
    else:
        with pytest.warns(UserWarning, match="named no unit"):
            prepared(tmp_path / "m.xyz")[0].calculator()


def test_fine_tuning_refits_the_zero_of_energy(tmp_path):
    (tmp_path / "m.xyz").write_text(TEXT.replace("energy=-20", "energy=-30"))
    (source, _), (task, data) = prepared(FILE), prepared(tmp_path / "m.xyz")
    with torch.no_grad():
        source.network.shift += 5
        assert "refitted" in task.load_pretrained(source)[0]
    batch = data.matrices("train")
    assert (task.network(*batch.inputs) - batch.forms).mean().abs() < 1e-3


STRANGE = {
    "O1 is 0.60 angstrom from H2": Atoms("OH", [[0, 0, 0], [0.6, 0, 0]]),
    "has no neighbour within 2.50": Atoms("OH", [[0, 0, 0], [2.5, 0, 0]]),
    "far more neighbours": bulk("H", "sc", a=1.5),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("message", STRANGE)
def test_a_strange_geometry_gets_one_warning(message):
    task, _ = prepared(FILE)
    task.predict(ase.io.read(FILE, ":"))
    calculator, moved = task.calculator(), STRANGE[message].copy()
    for call in (task.predict, calculator.get_forces):
        with pytest.warns(UserWarning) as caught:
            call(moved)
        assert any(message in str(warning.message) for warning in caught)
    moved.rattle(0.001)
    calculator.get_forces(moved)


def test_a_cell_that_cannot_be_meant_is_refused(exact):
    for cell in ([0, 0, 0], [0.4, 0.4, 0.4], [[3, 0, 0], [3, 0, 0], [0, 0, 3]]):
        with pytest.raises(UserError, match="cell is missing or too small"):
            exact.predict(Atoms("H", cell=cell, pbc=True))
    with pytest.raises(UserError, match="atoms 1 and 2 are under"):
        exact.predict(Atoms("HH", [[0, 0, 0], [4, 0, 0]], cell=[4, 4, 4], pbc=True))


def test_predict_writes_forces_in_the_format_that_is_named(tmp_path, capsys):
    task = untrained()
    expected = task.predict(ase.io.read(FILE, ":"))
    forces, energies = torch.cat([p.forces for p in expected]), [p.energy for p in expected]
    task.predict_file(str(FILE), None)
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    written = [[float(row[f"force_{axis}"]) for axis in "xyz"] for row in rows]
    np.testing.assert_allclose(written, forces, atol=1e-7)
    assert (rows[1]["atom"], float(rows[1]["energy"])) == ("H2", energies[0])
    task.predict_file(str(FILE), str(tmp_path / "out.xyz.gz"))
    frames = ase.io.read(tmp_path / "out.xyz.gz", ":")
    np.testing.assert_allclose(np.concatenate([a.get_forces() for a in frames]), forces, atol=1e-7)
    assert [a.get_total_energy() for a in frames] == energies and frames[3].pbc.all()
    task.predict_file(str(FILE), str(tmp_path / "out.npz"), entries=True)
    with np.load(tmp_path / "out.npz") as arrays:
        np.testing.assert_array_equal(arrays["forces"][3, :2], expected[3].forces)
        np.testing.assert_allclose(arrays["matrix"].sum((1, 2)), energies, rtol=1e-12)
    for name in ("out.xlsx", "out.json", "out.npz.gz", "out.parquet.gz"):
        with pytest.raises(UserError, match="Cannot write"):
            task.predict_file("never read", str(tmp_path / name))


def test_the_shipped_energy_model_has_a_calculator():
    model, atoms = scatterzoo.load("energy-qm7").double(), methanol()
    with pytest.warns(UserWarning, match="energies alone"):
        atoms.calc = model.calculator()
    numerical = calculate_numerical_forces(atoms, 1e-5, iatoms=[0])
    np.testing.assert_allclose(atoms.get_forces()[:1], numerical, atol=1e-4)
    energy = model.predict(atoms)[0].form * units.kcal / units.mol
    assert atoms.get_potential_energy() == pytest.approx(energy)
    assert not atoms.calc.get_forces(Atoms("C")).any()
    with pytest.warns(UserWarning, match="H1 is 0.50 angstrom from H2"):
        model.predict(Atoms("HH", [[0, 0, 0], [0.5, 0, 0]]))


def test_soap_solves_a_problem_that_is_too_skewed_for_adam():
    skew = torch.linalg.qr(torch.randn(8, 8))[0] * torch.logspace(-2, 0, 8)
    target, errors = torch.randn(2, 8, 8), []
    for optimizer_class in (Soap, torch.optim.Adam):
        weight = torch.zeros(2, 8, 8, requires_grad=True)
        optimizer = optimizer_class([weight], 0.1, (0.9, 0.99))
        for _ in range(150):
            optimizer.zero_grad()
            ((weight - target) @ skew).square().sum().backward()
            optimizer.step()
        errors.append((weight.detach() - target).square().mean())
    assert errors[0] < 0.1 * errors[1]


@pytest.mark.filterwarnings("error:.*new proportions")
def test_a_formula_that_training_leaves_open_gets_a_warning(tmp_path):
    waters = [atoms for atoms in ase.io.read(FILE, ":") if len(atoms) == 3]
    ase.io.write(tmp_path / "m.xyz", waters)
    task, _ = prepared(tmp_path / "m.xyz")
    dimer = waters[0] + waters[1]
    dimer.positions[3:] += 2
    task.predict(dimer)
    prepared(FILE)[0].predict(molecule("H2O2"))  # Water and OH fix both elements' energies.
    with pytest.warns(UserWarning, match="Molecule 2 .* new proportions"):
        task.predict([dimer, molecule("H2O2")])
    task.load_state_dict({k: v for k, v in task.state_dict().items() if "formulas" not in k})
    task.predict(molecule("H2O2"))


def test_units_that_a_file_states_are_heeded(tmp_path):
    path = tmp_path / "m.xyz"
    for text, target in [("energy_unit", "dft_energy"), ("dft_energy_unit", None)]:
        path.write_text(TEXT.replace("energy=", "dft_energy=").replace("energy_unit", text))
        assert ForceFiles(train=path, target=target).model_metadata["unit"] == "eV"
    for stated, setting in [("forces_unit=Ha/bohr", "force"), ("length_unit=bohr", "length")]:
        path.write_text(TEXT.replace("note=made-up", stated))
        with pytest.raises(UserError, match=f"has {stated}.*data.{setting}_unit"):
            ForceFiles(train=path).size("train")
    with pytest.raises(UserError, match="has length_unit=bohr, but the model works in angstrom"):
        untrained().predict_file(str(path), None)
    path.write_text(TEXT.replace("note=made-up", "force_unit=eV/A length_unit=Ang"))
    data = ForceFiles(train=path)
    data.size("train")
    assert "Energies are in eV, positions in angstrom and forces in eV/angstrom." in data.notes()


def test_predictions_name_their_units_and_may_have_a_row_a_molecule(tmp_path, capsys):
    task = untrained(unit="hartree", force_unit="hartree/bohr")
    task.predict_file(str(FILE), None, entries=False)
    out, err = capsys.readouterr()
    energies = [p.energy for p in task.predict(ase.io.read(FILE, ":"))]
    assert [float(row["energy"]) for row in csv.DictReader(io.StringIO(out))] == energies
    assert "forces in hartree/bohr" in err
    for name in ("out.xyz", "out.npz"):
        task.predict_file(str(FILE), str(tmp_path / name))
    assert ase.io.read(tmp_path / "out.xyz").info["force_unit"] == "hartree/bohr"
    with np.load(tmp_path / "out.npz") as arrays:
        assert arrays["labels"][3].tolist() == ["O1", "H2", ""]


def test_the_pair_curves_add_up_to_the_energy(exact):
    batch = pair_vectors(as_molecules(crystal()), ("H", "C", "O"), 3.0, torch.float64)
    entries = exact.network.entries(*batch.inputs[:3])[1].detach()
    distances = replace(batch, features=batch.features.norm(dim=1, keepdim=True))
    figure = distance_curves(distances, entries, ("H", "C", "O"), "eV")
    drawn = sum(dots.get_offsets()[:, 1].sum() for axes in figure.axes for dots in axes.collections)
    assert drawn + sum(REFERENCES) == pytest.approx(exact.predict(crystal())[0].energy, abs=1e-9)
