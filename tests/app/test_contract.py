"""What every model, present and future, must do. A file in ``tests/tiny`` enrols one."""

import copy
import pickle
import shutil
import signal
import warnings

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint

import scatterzoo
from scatterzoo.app import main
from scatterzoo.core import kinds
from tests.support import (
    SHORT,
    TINY,
    VARIANTS,
    Recorder,
    Tiny,
    assert_same_tensors,
    metrics_of,
    own_trainer,
    plain,
    signal_at,
    weights_of,
)


@pytest.fixture(scope="session")
def run(tiny, tmp_path_factory):
    """A short run, and the parameters that got gradient in it."""
    reached = set()

    def note_gradients(trainer, task):
        reached.update(n for n, p in task.named_parameters() if p.grad is not None and p.grad.any())

    words = [*tiny.overrides, *SHORT, "trainer=cpu", f"run_dir={tmp_path_factory.mktemp('run')}"]
    callback = LambdaCallback(on_after_backward=note_gradients)
    return scatterzoo.train(*words, callbacks=[callback], logger=False), reached


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("scatterzoo.app.report.Report.write", lambda *_, **__: None)


def test_every_kind_is_enrolled(command):
    configs = [command("train", "--cfg", *Tiny.read(p.stem).overrides) for p in TINY.glob("*.yaml")]
    for kind in set(kinds.installed("scatterzoo.models")) - {"supervised"}:  # That one is a frame.
        assert any(f"model:\n  kind: {kind}\n" in config for config in configs), kind


def test_every_parameter_gets_gradient(run):
    trained, reached = run
    assert {name for name, p in trained.model.named_parameters() if p.requires_grad} == reached


def test_the_weights_alone_give_the_same_predictions(run, tiny, tmp_path):
    task = run[0].model.train()
    loaded = scatterzoo.load(shutil.copy(run[0].folder / "model.safetensors", tmp_path))
    assert plain(loaded.predict(tiny.inputs)) == plain(task.predict(tiny.inputs))
    assert task.training, "predict must put the mode back"


def test_the_plain_network_is_the_tasks(run):
    network = scatterzoo.load_network(run[0].folder)
    assert not isinstance(network, pl.LightningModule)
    assert not network.training
    assert_same_tensors(network.state_dict(), run[0].model.network.state_dict())
    assert not [name for name in weights_of(run[0].folder) if "baseline" in name]


def test_evaluate_gives_the_same_metrics(run, command, tmp_path):
    command("evaluate", f"weights={run[0].folder}", "trainer=cpu", f"run_dir={tmp_path}")
    again = metrics_of(tmp_path)
    assert again == pytest.approx({key: metrics_of(run[0].folder)[key] for key in again}, rel=1e-6)
    assert again.keys() >= {key for key in run[0].metrics if key.startswith(("test/", "baseline/"))}
    assert (tmp_path / "examples.jsonl").read_text("utf-8").strip()


def test_the_report_has_the_models_own_figures(run):
    page = (run[0].folder / "report.html").read_text("utf-8")
    curves, own = page.split("show the first validation batch")
    assert curves.count("<img") == 1 and "<img" in own


def test_resuming_in_mid_run_is_exact(run, tiny, command, tmp_path, no_report):
    with signal_at(2), pytest.raises(SystemExit) as stop:
        main(["train", *tiny.overrides, *SHORT, "trainer=cpu", f"run_dir={tmp_path}"])
    assert stop.value.code == 128 + signal.SIGTERM
    torch.manual_seed(123)
    command("train", f"resume={tmp_path}")
    for name in ("model.safetensors", "checkpoints/last.ckpt"):
        assert_same_tensors(weights_of(tmp_path / name), weights_of(run[0].folder / name))


def test_fine_tuning_starts_from_the_same_predictions(run, tiny, train, no_report):
    words = [*tiny.overrides, *SHORT, "trainer.max_steps=0", "test=false", "check_gradients=false"]
    tuned = train(*words, "seed=1", f"init_from={run[0].folder}")
    assert_same_tensors(weights_of(tuned), weights_of(run[0].folder))


def test_mixed_precision_trains_without_warnings(tiny, train, capsys, no_report):
    words = ["trainer.precision=bf16-mixed", "trainer.max_steps=2", "test=false"]
    assert metrics_of(train(*tiny.overrides, *SHORT, *words))["steps"] == 2
    assert "warning" not in capsys.readouterr().err


def test_a_users_own_trainer(run, tiny, command, tmp_path):
    if tiny.name in VARIANTS:
        pytest.skip("another config has the same task")
    words, monitor = [*tiny.overrides, *SHORT], run[0].metrics
    watched = next(key for key in monitor if key.startswith("val/"))
    schedule = {"max_steps": 6, "val_check_interval": 3, "check_val_every_n_epoch": None}
    model, data = scatterzoo.build(*words)
    assert isinstance(model, pl.LightningModule) and isinstance(data, pl.LightningDataModule)

    logger, stopping = Recorder(), EarlyStopping(watched, patience=5)
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = own_trainer(logger=logger, callbacks=[stopping, saving], **schedule)
    trainer.fit(model, data)
    assert logger.steps("train/loss") == [0, 1, 2, 3, 4, 5]
    assert logger.steps(watched) == [2, 5]
    assert stopping.best_score == min(logger.values(watched))
    assert logger.hyperparameters.keys() <= model.hparams.keys() == model.settings.keys()

    (validated,) = trainer.validate(model, data, verbose=False)
    assert validated[watched] == logger.values(watched)[-1]
    (tested,) = trainer.test(model, data, verbose=False)
    assert tested.keys() == {key for key in monitor if key.startswith(("test/", "baseline/"))}
    predicted = [result for batch in trainer.predict(model, data) for result in batch]
    assert len(predicted) == data.size("test")

    last, expected = tmp_path / "step=6.ckpt", plain(model.predict(tiny.inputs))
    for loaded in (type(model).load_from_checkpoint(last), scatterzoo.load(last)):
        assert plain(loaded.predict(tiny.inputs)) == expected
    command("evaluate", f"weights={last}", "trainer=cpu", f"run_dir={tmp_path}")
    scores = {key: metrics_of(tmp_path)[key] for key in tested}
    assert scores == pytest.approx(tested, rel=1e-5, abs=1e-7)

    middle = tmp_path / "step=2.ckpt"
    resumed = type(model).load_from_checkpoint(middle)
    own_trainer(**schedule).fit(resumed, scatterzoo.build(*words)[1], ckpt_path=middle)
    assert_same_tensors(resumed.state_dict(), model.state_dict())


def test_a_plain_loop(tiny):
    model, data = scatterzoo.build(*tiny.overrides, *SHORT)
    start, configured = copy.deepcopy(model.state_dict()), model.configure_optimizers()
    optimizer, scheduler = configured["optimizer"], configured["lr_scheduler"]["scheduler"]
    batches = (batch for _ in range(6) for batch in data.train_dataloader())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*set_step")
        for step, batch in zip(range(6), batches, strict=False):
            model.set_step(step)
            optimizer.zero_grad()
            model.loss(batch)["loss"].backward()
            optimizer.step()
            scheduler.step()
    assert model.progress == 5 / 6
    assert any(not torch.equal(start[name], tensor) for name, tensor in model.named_parameters())
    copied = pickle.loads(pickle.dumps(model))
    assert plain(copied.predict(tiny.inputs)) == plain(model.predict(tiny.inputs))
