"""Files saved by every release must open, predict the same, and resume."""

import json
import shutil

import pytest
import torch

import scatterzoo
from scatterzoo.core import kinds, weights
from tests.support import ROOT, Tiny, assert_alike, metrics_of, plain

FIXTURES = ROOT / "tests" / "fixtures"
# How far in all the release that saved each run moves its parameters in the two steps that are
# left. That depends on the saved optimizer state, the schedule and the order of the batches.
MOVED = {
    "format-1/copynet": 2.826,
    "format-1/copynet_pointer": 1.93,
    "format-1/copynet_transformer": 3.298,
    "format-1/keyframes": 0.1472,
    "format-1/keyframes_paper": 1.796,
    "format-1/keyframes_planted": 1.391,
    "format-1/stn": 0.8373,
    "format-1/stn_spline_heads": 4.668,
    "format-1/symmetric": 0.3286,
    "format-1/symmetric_covariance": 0.08118,
    "format-1/symmetric_energy": 0.1117,
    "format-1/symmetric_square": 0.4012,
}
each_fixture = pytest.mark.parametrize(
    "name", sorted(path.relative_to(FIXTURES).as_posix() for path in FIXTURES.glob("format-*/*"))
)


def test_each_kind_has_a_fixture_in_the_current_format():
    folders = (FIXTURES / f"format-{weights.FORMAT_VERSION}").iterdir()
    assert {weights.read(f).kind for f in folders} >= set(kinds.installed("scatterzoo.models")) - {
        "supervised"
    }


@each_fixture
def test_saved_files_predict_as_they_did(name):
    folder = FIXTURES / name
    inputs = Tiny.read("tiny", folder).inputs
    for file, expected in json.loads((folder / "predictions.json").read_text()).items():
        assert_alike(plain(scatterzoo.load(folder / file).predict(inputs)), expected)


@each_fixture
def test_a_saved_run_resumes(name, command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("scatterzoo.app.report.Report.write", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests" / "tiny", tmp_path / "tests" / "tiny")  # Its data, if any.
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    before = dict(scatterzoo.load(run / "checkpoints/last.ckpt").named_parameters())
    command("train", f"resume={run}")
    assert "Resuming from step 4" in capsys.readouterr().err
    assert metrics_of(run)["steps"] == 6
    if name in MOVED:
        checkpoint = torch.load(run / "checkpoints/last.ckpt")
        after = checkpoint.get("current_model_state", checkpoint["state_dict"])
        moved = sum((after[key] - tensor).abs().sum().item() for key, tensor in before.items())
        assert moved == pytest.approx(MOVED[name], rel=0.02)


def test_a_released_freeze_pattern_keeps_its_meaning():
    def frozen(*words):
        model, _ = scatterzoo.build(*words)
        return {n.rsplit(".", 2)[0] for n, p in model.named_parameters() if not p.requires_grad}

    assert frozen("model=symmetric", "freeze=model.network.node") == {"network.pair_network.node"}
    assert frozen("model=keyframes", "freeze=classifier") == {"network"}
    assert all(
        name.startswith("network.fcn") for name in frozen("model=keyframes", "freeze=network")
    )
