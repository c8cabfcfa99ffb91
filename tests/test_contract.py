"""What every model, present and future, must do. A file in ``tests/tiny`` enrols one."""

import shutil

import pytest
import torch

import scatterzoo
from scatterzoo.app.guard import Guard
from scatterzoo.app.terminal import Stopped
from scatterzoo.core import kinds
from tests.support import (
    SHORT,
    TINY,
    Tiny,
    assert_same_tensors,
    metrics_of,
    plain,
    signal_at,
    weights_of,
)


@pytest.fixture(scope="session")
def run(tiny, train):
    """A short run's folder, the task that it trained, and the parameters that got gradient."""
    tasks, reached = [], set()

    def note_gradients(guard, trainer, task):
        tasks.append(task)
        reached.update(n for n, p in task.named_parameters() if p.grad is not None and p.grad.any())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Guard, "on_after_backward", note_gradients)
        folder = train(*tiny.overrides, *SHORT)
    return folder, tasks[0], reached


def test_every_kind_is_enrolled(command):
    configs = [command("train", "--cfg", *Tiny.read(p.stem).overrides) for p in TINY.glob("*.yaml")]
    for kind in kinds.installed("scatterzoo.models"):
        assert any(f"model:\n  kind: {kind}\n" in config for config in configs), kind


def test_every_parameter_gets_gradient(run):
    _, task, reached = run
    assert {name for name, p in task.named_parameters() if p.requires_grad} - reached == set()


def test_the_weights_alone_give_the_same_predictions(run, tiny, tmp_path):
    folder, task, _ = run
    loaded = scatterzoo.load(shutil.copy(folder / "model.safetensors", tmp_path))
    assert plain(loaded.predict(tiny.inputs)) == plain(task.predict(tiny.inputs))
    assert task.training, "predict must put the mode back"


def test_evaluate_gives_the_same_metrics(run, command, tmp_path):
    command("evaluate", f"weights={run[0]}", "trainer=cpu", f"run_dir={tmp_path}")
    again = metrics_of(tmp_path)
    assert again == pytest.approx({key: metrics_of(run[0])[key] for key in again}, rel=1e-6)
    assert (tmp_path / "examples.jsonl").read_text("utf-8").strip()


def test_the_report_has_the_models_own_figures(run):
    assert (run[0] / "report.html").read_text("utf-8").count("<img") >= 2


def test_resuming_in_mid_run_is_exact(run, tiny, command, tmp_path, monkeypatch):
    monkeypatch.setattr("scatterzoo.app.report.write", lambda *_: None)
    with signal_at(2), pytest.raises(Stopped):
        command("train", *tiny.overrides, *SHORT, "trainer.accelerator=cpu", f"run_dir={tmp_path}")
    torch.manual_seed(123)
    command("train", f"resume={tmp_path}")
    for name in ("model.safetensors", "checkpoints/last.ckpt"):
        assert_same_tensors(weights_of(tmp_path / name), weights_of(run[0] / name))


def test_fine_tuning_starts_from_the_same_predictions(run, tiny, train, monkeypatch):
    monkeypatch.setattr("scatterzoo.app.report.write", lambda *_: None)
    words = [*tiny.overrides, *SHORT, "trainer.max_steps=0", "test=false", "check_gradients=false"]
    tuned = train(*words, "seed=1", f"init_from={run[0]}")
    assert_same_tensors(weights_of(tuned), weights_of(run[0]))


def test_mixed_precision_trains_without_warnings(tiny, train, monkeypatch, capsys):
    monkeypatch.setattr("scatterzoo.app.report.write", lambda *_: None)
    words = ["trainer.precision=bf16-mixed", "trainer.max_steps=2", "test=false"]
    assert metrics_of(train(*tiny.overrides, *SHORT, *words))["steps"] == 2
    assert "warning" not in capsys.readouterr().err
