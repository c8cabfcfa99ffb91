"""Files saved by every release must open, predict the same, and resume."""

import json
import shutil

import pytest

import scatterzoo
from scatterzoo.core import kinds, weights
from tests.support import ROOT, Tiny, assert_alike, metrics_of, plain

FIXTURES = ROOT / "tests" / "fixtures"
each_fixture = pytest.mark.parametrize(
    "name", sorted(path.relative_to(FIXTURES).as_posix() for path in FIXTURES.glob("format-*/*"))
)


def test_each_kind_has_a_fixture_in_the_current_format():
    folders = (FIXTURES / f"format-{weights.FORMAT_VERSION}").iterdir()
    assert {weights.read(f).kind for f in folders} >= set(kinds.installed("scatterzoo.models"))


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
    command("train", f"resume={shutil.copytree(FIXTURES / name, tmp_path / 'run')}")
    assert "Resuming from step 4" in capsys.readouterr().err
    assert metrics_of(tmp_path / "run")["steps"] == 6
