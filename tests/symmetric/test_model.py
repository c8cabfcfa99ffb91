"""model.py by itself, and what the networks' files may import."""

import ast
import copy
import doctest
import pickle
import runpy
import shutil
import sys

import pytest
import torch

import scatterzoo
from scatterzoo.core.data import seeded
from scatterzoo.models.symmetric import model
from scatterzoo.models.symmetric.scaled import SquareRegressor
from tests.support import ROOT, Tiny

FOLDER = ROOT / "models" / "symmetric"
PAIRS, SIZES = torch.tensor([[0, 1], [2, 1], [4, 5]]), torch.tensor([3, 1, 2])


def imports(name):
    nodes = list(ast.walk(ast.parse((FOLDER / name).read_bytes())))
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    found = plain | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    return {m for m in found if m.partition(".")[0] not in {"torch", *sys.stdlib_module_names}}


def test_the_networks_import_no_data_code():
    assert imports("model.py") == {"scatterzoo.layers"}
    others = imports("scaled.py") | imports("energy.py") | imports("covariance.py")
    assert others == {"scatterzoo.layers", "scatterzoo.core.radial", model.__name__}


def test_a_copy_of_the_file_trains(tmp_path):
    copied = runpy.run_path(str(shutil.copy(FOLDER / "model.py", tmp_path)))
    network = copied["SymmetricRegressor"]()
    optimizer, losses = torch.optim.Adam(network.parameters(), 3e-3), []
    inputs, true = (torch.randn(6, 1), torch.randn(3, 1), PAIRS, SIZES), torch.randn(1, 3)
    for _ in range(60):
        losses.append(copied["form_loss"](network(*inputs), true))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.5 * losses[0]


def test_the_docstring_runs():
    assert doctest.testmod(model) == (0, 4)


def test_the_forms_are_those_of_dense_matrices():
    network, d = model.SymmetricRegressor(), torch.randn(2, 6)
    inputs = torch.randn(6, 1), torch.randn(3, 1), PAIRS
    on, off = network.entries(*inputs)
    dense = on.diag()
    for (i, j), value in zip(PAIRS, off, strict=True):
        dense[i, j] = dense[j, i] = value
    spans = slice(0, 3), slice(3, 4), slice(4, 6)
    expected = torch.stack([(d[:, s] @ dense[s, s] * d[:, s]).sum(1) for s in spans], 1)
    torch.testing.assert_close(network(*inputs, SIZES, d), expected)
    sums = torch.stack([dense[s, s].sum() for s in spans])
    torch.testing.assert_close(network(*inputs, SIZES), sums[None])


def test_a_squares_entries_are_those_that_its_forms_imply():
    network, inputs = SquareRegressor(), (torch.randn(6, 1), torch.randn(3, 1), PAIRS)
    on, off = network.entries(*inputs)
    unit = torch.eye(6)
    torch.testing.assert_close(network(*inputs, SIZES, unit).sum(1), on)
    both = network(*inputs, SIZES, unit[PAIRS].sum(1)).sum(1)
    torch.testing.assert_close(both, on[PAIRS].sum(1) + 2 * off)


def test_the_loss_worked_by_hand():
    forms, true = torch.tensor([[1.0, 8.0]]), torch.tensor([[2.0, 2.0]])
    assert model.form_loss(forms, true) == (1 + 36) / 2
    assert model.form_loss(forms, true, unit=2.0, huber=1.0) == (0.125 + 2.5) / 2
    with pytest.raises(ValueError, match=r"true\[None\]"):
        model.form_loss(forms, true[0])


@pytest.mark.parametrize("name", ["symmetric", "symmetric_energy", "symmetric_covariance"])
def test_a_copy_of_a_task_uses_its_own_network(name, build):
    task, data = build(*Tiny.read(name).overrides)
    batch = data.batch("train", [0, 1], seeded(0))
    for twin in (copy.deepcopy(task), pickle.loads(pickle.dumps(task))):
        loss = twin.loss(batch)["loss"]
        assert loss == task.loss(batch)["loss"]
        loss.backward()
        assert all(p.grad is not None for p in twin.parameters())
        assert all(p.grad is None for p in task.parameters())


def test_fine_tuning_keeps_this_datas_baseline(build):
    words = Tiny.read("symmetric_energy").overrides[:2]
    task, _ = build(*words, "data.elements=[H,C,N,O,S]")
    own, shipped = task.baseline_models["linear"].weight.clone(), scatterzoo.load("energy-qm7")
    with torch.no_grad():
        task.load_pretrained(shipped)
    assert torch.equal(task.network.shift, shipped.network.shift)
    assert torch.equal(task.baseline_models["linear"].weight, own)
    assert shipped.baseline_models["linear"].weight.any()
    assert all(name.startswith("network.") for name in task.state_dict())
