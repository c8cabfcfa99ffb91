"""Examples in memory give what the same examples give from a file."""

import ase.io
import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from ase.build import molecule
from ase.calculators.lj import LennardJones

from scatterzoo.core.data import seeded
from scatterzoo.core.errors import UserError
from scatterzoo.data.matrices.files import MatrixFiles
from scatterzoo.data.matrices.market import Market
from scatterzoo.data.matrices.molecules import Molecules
from scatterzoo.models.symmetric.module import SymmetricTask
from tests.support import TINY

SPLITS = ("train", "val", "test")
XYZ, PRICES = TINY / "symmetric_energy.xyz", TINY / "symmetric_covariance.csv"


def holding(data, **examples):
    data.examples_in_memory.update(examples)
    return data


def assert_same_matrices(ours, theirs):
    assert ours.model_metadata == theirs.model_metadata
    for split in SPLITS:
        a, b = ours.matrices(split), theirs.matrices(split)
        assert a.names.tolist() == b.names.tolist()
        assert a.node_labels() == b.node_labels()
        torch.testing.assert_close((*a.inputs, a.forms), (*b.inputs, b.forms))


def rows():
    random, found = np.random.default_rng(0), []
    for k in range(20):
        found += [{"matrix": k, "i": i, "j": i, "mass": random.random()} for i in range(3)]
        found += [{"matrix": k, "i": 0, "j": j, "gap": random.random(), "form": k} for j in (1, 2)]
    return found


def arrays():
    random = np.random.default_rng(0)
    shapes = {"features": (6, 2), "nodes": (4, 1), "d": (3, 4), "form": (3,)}
    return {key: random.random((20, *shape)) for key, shape in shapes.items()}


def each(whole):
    return [{key: value[k] for key, value in whole.items()} for k in range(20)]


ROWS = {
    "dicts": list,
    "DataFrame": pd.DataFrame,
    "floats as labels": lambda found: pd.DataFrame(found).astype({"j": float}),
    "Dataset": lambda found: datasets.Dataset.from_pandas(pd.DataFrame(found)),
}


@pytest.mark.parametrize("form", ROWS)
def test_rows_of_the_pair_table(form, tmp_path):
    pd.DataFrame(rows()).to_csv(tmp_path / "t.csv", index=False)
    data = holding(MatrixFiles(), train=ROWS[form](rows()))
    assert_same_matrices(data, MatrixFiles(train=tmp_path / "t.csv"))


ARRAYS = {
    "whole": dict,
    "arrays": each,
    "tensors": lambda whole: each({key: torch.tensor(value) for key, value in whole.items()}),
    "Dataset": lambda whole: datasets.Dataset.from_dict(whole),
    "DataFrame": lambda whole: datasets.Dataset.from_dict(whole).to_pandas(),
}


@pytest.mark.parametrize("form", ARRAYS)
def test_arrays(form, tmp_path):
    np.savez(tmp_path / "m.npz", **arrays())
    data = holding(MatrixFiles(), train=ARRAYS[form](arrays()))
    assert_same_matrices(data, MatrixFiles(train=tmp_path / "m.npz"))


def test_matrices_of_different_sizes_and_splits_of_their_own():
    small = {"features": [[0.5]], "matrix": [[1, 2], [2, 3]], "d": [1, -2], "name": "small"}
    large = {"features": [[1], [2], [3]], "matrix": np.ones((3, 3))}
    data = holding(MatrixFiles(), train=[small, large], val=[large], test=[small])
    assert [data.size(split) for split in SPLITS] == [2, 1, 1]
    train = data.matrices("train")
    assert dict(zip(train.names, train.forms[0].tolist(), strict=True)) == {"small": 5, "1": 9}
    task = SymmetricTask(**data.model_metadata)
    task.prepare(data)
    assert task.loss(data.batch("train", [0, 1], seeded(0)))["loss"].isfinite()


ONE, ROW = {"features": [[1.0]], "form": 2}, {"matrix": "a", "i": 0, "j": 1, "x": 1, "form": 2}
BAD_MATRICES = {
    "none": ([], "train= has no examples"),
    "not a dict": ([ONE, 3], r"train\[1\] must be a dict of arrays"),
    "not a row": ([(1, 2)], r"train\[0\] must be a dict of a row's cells"),
    "key": ([ONE, {**ONE, "forms": 1}], r"train\[1\] has an unknown array 'forms'.*form"),
    "axes": ([{**ONE, "features": [1.0]}], r"train\[0\]: features must have shape \[P, F\]"),
    "ragged": ([{**ONE, "features": [[1], [1, 2]]}], r"train\[0\]: features is ragged"),
    "width": ([ONE, {**ONE, "features": [[1, 2]]}], r"train\[1\] has 2 features a pair"),
    "no form": ([ONE, {"features": [[1.0]]}], r"train\[1\] has no form .* train\[0\] has a form"),
    "no target": ([{"features": [[1.0]]}], "train has nothing to learn from"),
    "word": ([ROW, {**ROW, "j": 2, "x": "far"}], "train, row 1, column 'x'"),
    "no label": ([ROW, {**ROW, "j": np.nan}], "train, row 1, column 'j' is empty"),
    "no column": ([{"i": 0, "j": 1}], "train has no column 'matrix'"),
}


@pytest.mark.parametrize(("examples", "message"), BAD_MATRICES.values(), ids=BAD_MATRICES)
def test_a_bad_matrix_is_named(examples, message):
    with pytest.raises(UserError, match=message):
        holding(MatrixFiles(), train=examples).size("train")


def as_dict(atoms):
    energy = atoms.get_potential_energy()
    return {"symbols": str(atoms.symbols), "positions": atoms.positions.tolist(), "energy": energy}


MOLECULES = {
    "Atoms": list,
    "pairs": lambda found: [(a.copy(), torch.tensor(a.get_potential_energy())) for a in found],
    "dicts": lambda found: map(as_dict, found),
    "DataFrame": lambda found: datasets.Dataset.from_list([*map(as_dict, found)]).to_pandas(),
}


@pytest.mark.parametrize("form", MOLECULES)
def test_molecules(form):
    data = holding(Molecules(), train=MOLECULES[form](ase.io.read(XYZ, ":")))
    assert_same_matrices(data, Molecules(train=XYZ))


def test_a_shared_calculator_does_not_lend_one_molecule_anothers_energy():
    both, calculator = [molecule("H2O"), molecule("CH4")], LennardJones()
    for atoms in both:
        atoms.calc = calculator
        energy = atoms.get_potential_energy()
    data = holding(Molecules(), train=both, val=both[1:], test=both)
    assert data.matrices("val").forms.item() == pytest.approx(energy)
    with pytest.raises(UserError, match=r"test\[0\] has no energy"):
        data.size("test")


ATOM = {"symbols": "H", "positions": [[0, 0, 0]], "energy": 1}
BAD_MOLECULES = {
    "text": ("H2O", "must be an ase.Atoms"),
    "no positions": ({"symbols": "H", "energy": 1}, "has no positions"),
    "count": ({**ATOM, "symbols": "H2"}, "must be an ase.Atoms"),
    "no energy": (molecule("H2"), "has no energy"),
    "nan": ({**ATOM, "energy": np.nan}, "energy must be one finite number"),
    "large": ((molecule("CH4"), 1), "above the limit of 3. Raise data.max_atoms"),
}


@pytest.mark.parametrize(("example", "message"), BAD_MOLECULES.values(), ids=BAD_MOLECULES)
def test_a_bad_molecule_is_named(example, message):
    with pytest.raises(UserError, match=rf"val\[1\].*{message}"):
        holding(Molecules(max_atoms=3), train=[ATOM], val=[ATOM, example]).size("val")


def frame():
    return pd.read_csv(PRICES, index_col="date", parse_dates=True)


FRAMES = {
    "dates as the index": frame,
    "newest first": lambda: frame()[::-1].rename_axis(None),
    "a column of dates": lambda: pd.read_csv(PRICES),
    "dicts": lambda: pd.read_csv(PRICES).to_dict("records"),
    "no dates": lambda: frame().reset_index(drop=True),
    "array": lambda: frame().to_numpy(),
    "tensor": lambda: torch.tensor(frame().to_numpy()),
}


@pytest.mark.parametrize("form", FRAMES)
def test_prices(form):
    ours, theirs = (
        holding(Market(horizon=5), train=FRAMES[form]()),
        Market(prices=PRICES, horizon=5),
    )
    for split in SPLITS:
        assert ours.origins(split).tolist() == theirs.origins(split).tolist()
        (a,), (b,) = (data.batch(split, [1], seeded(0)) for data in (ours, theirs))
        torch.testing.assert_close((a.history, a.future), (b.history, b.future), equal_nan=True)
    assert "The test split has" in ours.notes()[-1]


def test_another_market_is_tested_whole():
    ours = holding(Market(horizon=5), train=frame()[:100], test=frame())
    assert ours.origins("test").tolist() == Market(test=PRICES, horizon=5).origins("test").tolist()


def test_prices_that_cannot_work_are_refused():
    for settings, examples, message in [
        ({}, {"train": frame(), "val": frame()}, "split by time"),
        ({}, {"train": -frame()}, "train, row 0, column 'made'"),
        ({}, {"train": np.ones(9)}, r"shape \[days, assets\]"),
        ({}, {"train": np.ones((0, 3))}, "fewer than two"),
        ({"val_from": 2020}, {"train": frame().to_numpy()}, "need prices with dates"),
        ({"max_assets": 2}, {"train": frame().to_numpy()}, "Raise data.max_assets"),
    ]:
        with pytest.raises(UserError, match=message):
            holding(Market(**settings), **examples).size("train")
