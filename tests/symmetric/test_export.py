"""The networks outside the zoo: loaded alone, exported, and run by onnxruntime."""

import logging
import runpy
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from ase.build import molecule
from torch.export import Dim

import scatterzoo
from scatterzoo.core.data import seeded
from scatterzoo.data.matrices.hidden import HiddenFunction
from scatterzoo.models.symmetric import loading
from scatterzoo.models.symmetric.module import CovarianceTask, EnergyTask, SymmetricTask
from tests.support import ROOT, assert_same_tensors

SAVED = ROOT / "tests" / "fixtures" / "format-1"
NAMES = ["symmetric", "symmetric_square", "symmetric_energy", "symmetric_covariance"]
NODES, PAIRS = Dim("nodes"), Dim("pairs")
RAGGED = ({0: NODES}, {0: PAIRS}, {0: PAIRS}, {0: Dim("matrices")})
BATCHES = [["CH3CH2OH", "C6H6", "N", "H2O", "CH3SH"], ["H2"], ["C"]]


@pytest.fixture(autouse=True)
def _no_trace_log(monkeypatch):
    """pytest's log handler would have export write out every step."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "disabled", True)


def matrices(count, directions):
    return HiddenFunction(directions=directions).batch("train", list(range(count)), seeded(count))


def test_loading_imports_neither_lightning_nor_hydra():
    script = """
import sys, scatterzoo
print(*(type(scatterzoo.load_network(path)).__name__ for path in sys.argv[1:]))
print(*{"pytorch_lightning", "lightning_fabric", "hydra", "omegaconf"} & set(sys.modules))
"""
    words = [sys.executable, "-c", script, *(SAVED / name for name in NAMES)]
    printed = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert printed == "ScaledRegressor SquareRegressor EnergyNetwork CovarianceNetwork\n\n"


@pytest.mark.parametrize("name", NAMES)
def test_the_network_holds_every_saved_weight(name):
    task, network = scatterzoo.load(SAVED / name), scatterzoo.load_network(SAVED / name)
    assert_same_tensors(network.state_dict(prefix="network."), task.state_dict())
    assert task.model is task.network


def test_a_missing_setting_takes_the_tasks_default():
    atoms = {"elements": ["H"], "cutoff": 3.0, "surroundings": True, "unit": ""}
    for task, builder, metadata in [
        (SymmetricTask, loading.symmetric_network, HiddenFunction().model_metadata),
        (EnergyTask, loading.energy_network, atoms),
        (CovarianceTask, loading.covariance_network, {}),
    ]:
        torch.manual_seed(0)
        expected = task(**metadata).network.state_dict()
        torch.manual_seed(0)
        assert_same_tensors(builder(metadata).state_dict(), expected)


@pytest.mark.parametrize("definite", ["none", "square"])
def test_a_regressor_exports_for_any_batch(definite):
    settings = {**HiddenFunction().model_metadata, "positive_definite": definite}
    network = loading.symmetric_network(settings)
    shapes = (*RAGGED, {0: Dim("vectors"), 1: NODES})
    program = torch.export.export(network, matrices(3, 1).inputs, dynamic_shapes=shapes).module()
    for other in (matrices(7, 4), matrices(1, 0)):
        torch.testing.assert_close(program(*other.inputs), network(*other.inputs))


def test_the_covariance_network_exports_for_any_market():
    network = scatterzoo.load_network(SAVED / "symmetric_covariance")
    shapes = [dict.fromkeys(range(3), Dim.DYNAMIC)]
    program = torch.export.export(network, (torch.randn(3, 50, 7),), dynamic_shapes=shapes).module()
    for shape in [(2, 90, 12), (1, 70, 3), (1, 70, 1)]:
        returns = torch.randn(shape)
        returns[0, :9, 0] = torch.nan
        torch.testing.assert_close(program(returns), network(returns))


def test_the_shipped_model_gives_its_energies_when_exported(tmp_path):
    task, network = scatterzoo.load("energy-qm7"), scatterzoo.load_network("energy-qm7")
    export = runpy.run_path(str(ROOT / "examples" / "export_onnx" / "symmetric.py"))["export"]
    program = export(tmp_path).exported_program.module()
    session = onnxruntime.InferenceSession(tmp_path / "energy-qm7.onnx")
    for names in BATCHES:
        molecules = [molecule(name) for name in names]
        expected = [[prediction.form for prediction in task.predict(molecules)]]
        inputs = loading.molecule_inputs(network, molecules)
        feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
        np.testing.assert_allclose(program(*inputs).detach(), expected, rtol=1e-5)
        np.testing.assert_allclose(session.run(["energy"], feed)[0], expected, rtol=1e-5)
