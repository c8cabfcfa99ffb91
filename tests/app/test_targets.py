"""Hydra as its users know it: ``_target_``, config groups, resolvers and any Trainer argument."""

import csv
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

import scatterzoo
from scatterzoo.app.terminal import Stopped
from scatterzoo.core.errors import UserError
from tests.app import own_code
from tests.support import ROOT, assert_same_tensors, metrics_of, signal_at, weights_of

OWN = "tests.app.own_code"
FOREIGN = (f"model._target_={OWN}.Module", f"data._target_={OWN}.Data")
SUPERVISED = (
    "experiment=supervised",
    f"model.network._target_={OWN}.Network",
    f"data.train._target_={OWN}.Points",
)


def test_anyones_module_and_data_train_test_resume_and_load(command, train, tmp_path):
    words = [*FOREIGN, f"model.network._target_={OWN}.Network", "model.network.width=5"]
    recipe = ["trainer.max_epochs=6", "monitor.metric=val_acc", "monitor.mode=max"]
    whole = train(*words, *recipe)
    metrics = metrics_of(whole)
    assert metrics["test_acc"] > 0.9
    assert metrics["steps"] == 24
    assert not any(key.startswith("train_loss") for key in metrics)
    assert "val_acc" in (whole / "report.html").read_text("utf-8")

    with signal_at(8), pytest.raises(Stopped, match=f"model._target_={OWN}.Module"):
        command("train", *words, *recipe, f"run_dir={tmp_path}")
    with pytest.raises(UserError, match="names code to run.*model.network._target_"):
        command("train", f"resume={tmp_path}", *FOREIGN)
    command("train", f"resume={tmp_path}", *words)
    assert_same_tensors(weights_of(tmp_path), weights_of(whole))

    with pytest.raises(UserError, match="names code to run"):
        command("evaluate", f"weights={whole}")
    command("evaluate", f"weights={whole}", *words, f"run_dir={tmp_path / 'again'}")
    assert metrics_of(tmp_path / "again") == {"test_acc": metrics["test_acc"]}
    with pytest.raises(UserError, match="never chooses code.*task="):
        scatterzoo.load(whole)
    loaded = scatterzoo.load(whole, task=own_code.Module, network=own_code.Network(5))
    assert_same_tensors(loaded.state_dict(), weights_of(whole))


def test_a_module_with_its_own_loader_keeps_its_last_weights(train):
    folder = train(f"model._target_={OWN}.Alone", "trainer.max_steps=5")
    assert (metrics_of(folder)["steps"], metrics_of(folder)["best_step"]) == (5, 5)
    assert_same_tensors(weights_of(folder), weights_of(folder / "checkpoints/last.ckpt"))


def test_optimizer_settings_that_a_module_ignores_are_named():
    with pytest.warns(UserWarning, match="Module makes its own optimizer"):
        scatterzoo.build(*FOREIGN, "optimizer.lr=0.5")


def test_a_plain_network_and_dataset_get_a_whole_run(command, train, tmp_path):
    words = [*SUPERVISED, "data.train.count=200", "data.train.noise=0.1", "optimizer.lr=0.05"]
    whole = train(*words)
    metrics = metrics_of(whole)
    assert 0.8 < metrics["test/accuracy"] <= metrics["ci95/test/accuracy/high"]
    with signal_at(7), pytest.raises(Stopped):
        command("train", *words, f"run_dir={tmp_path}")
    command("train", f"resume={tmp_path}", *words)
    assert_same_tensors(weights_of(tmp_path), weights_of(whole))
    named = [word for word in words if not word.startswith("optimizer")]
    command("evaluate", f"weights={whole}", *named, f"run_dir={tmp_path / 'again'}")
    assert metrics_of(tmp_path / "again")["test/loss"] == metrics["test/loss"]
    model = scatterzoo.load(whole, network=own_code.Network())
    assert model.predict([[2.0, 1.0], [-1.0, -2.0]]).argmax(1).tolist() == [1, 0]


def test_a_target_in_the_working_folder_is_found(command, tmp_path, monkeypatch):
    shutil.copy(own_code.__file__, tmp_path / "my_project.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    command("train", "model._target_=my_project.Alone", "trainer.max_steps=1")
    assert len(list(tmp_path.glob("runs/Alone/*/model.safetensors"))) == 1


def test_any_optimizer_and_scheduler(command, baskets, tmp_path):
    words = [
        *("optimizer._target_=torch.optim.RMSprop", "optimizer.alpha=0.5"),
        *("scheduler._target_=torch.optim.lr_scheduler.StepLR", "scheduler.step_size=1"),
        "scheduler.interval=epoch",
    ]
    run = scatterzoo.train(*baskets, *words, f"run_dir={tmp_path}")
    (group, biases) = torch.load(tmp_path / "checkpoints/last.ckpt")["optimizer_states"][0][
        "param_groups"
    ]
    assert (group["alpha"], group["weight_decay"], biases["weight_decay"]) == (0.5, 0.01, 0)
    assert group["lr"] == pytest.approx(0.02 * 0.1**2)  # Two whole epochs of 13 in 30 steps.
    with pytest.raises(UserError, match="optimizer._target_=torch.optim.RMSprop"):
        command("train", f"resume={run.folder}")
    with pytest.raises(UserError, match="cannot change"):
        command("train", f"resume={run.folder}", "optimizer._target_=torch.optim.SGD")


def test_callbacks_from_the_command_line_and_from_a_group(command, train, baskets, tmp_path):
    (tmp_path / "callbacks").mkdir()
    (tmp_path / "callbacks" / "mine.yaml").write_text(
        f"note:\n  _target_: {OWN}.Note\n  path: ${{hydra:runtime.output_dir}}/notes.txt\n"
    )
    mine = [f"--config-dir={tmp_path}", "callbacks=[mine,top_k]"]
    typed = [f"+callbacks.more._target_={OWN}.Note", "+callbacks.more.path=${run_dir}/more.txt"]
    folder = train(*baskets, *mine, *typed)
    for name in ("notes.txt", "more.txt"):
        assert (folder / name).read_text().split()[1::2] == ["10", "20", "30"]
    assert len(list(folder.glob("checkpoints/epoch=*.ckpt"))) == 3
    with pytest.raises(UserError, match="callbacks.note._target_"):
        command("train", f"resume={folder}", typed[0])
    command("train", f"resume={folder}", *mine, "trainer.max_steps=31")
    assert (folder / "notes.txt").read_text().split()[-1] == "31"
    command("train", f"resume={folder}", "callbacks=default", "trainer.max_steps=32")
    assert (folder / "notes.txt").read_text().split()[-1] == "31"


def test_a_confirmed_targets_saved_arguments_call_no_resolver(command, train, baskets, monkeypatch):
    monkeypatch.setenv("PRIVATE", "hunter2")
    target = f"+callbacks.x._target_={OWN}.Note"
    folder = train(*baskets, target, "+callbacks.x.path=${run_dir}/x.txt", "trainer.max_steps=1")
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["callbacks"]["x"]["text"] = "${oc.env:PRIVATE}"
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(UserError, match="interpolation under callbacks"):
        command("train", f"resume={folder}", target, "trainer.max_steps=2")
    assert "hunter2" not in (folder / "x.txt").read_text()


def test_any_logger(command, baskets, tmp_path):
    words = ["logger._target_=pytorch_lightning.loggers.CSVLogger", f"logger.save_dir={tmp_path}"]
    command("train", *baskets, *words, f"run_dir={tmp_path / 'run'}")
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["step"] for row in rows if row["val/mae"]] == ["9", "19", "29"]
    assert float(rows[-1]["test/mae"]) == pytest.approx(metrics_of(tmp_path / "run")["test/mae"])


def test_mlflow_logs_into_the_runs_folder(command, baskets, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    mlflow, folder = pytest.importorskip("mlflow"), tmp_path / "a run"
    command("train", *baskets, "logger=mlflow", "logger.experiment_name=mine", f"run_dir={folder}")
    command("train", f"resume={folder}", "logger=mlflow", "trainer.max_steps=40")
    client = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    logged = [m.step for run in runs for m in client.get_metric_history(run.info.run_id, "val/mae")]
    assert sorted(logged) == [9, 19, 29, 39]


def test_wandb_logs_offline(python, baskets, tmp_path):
    pytest.importorskip("wandb")
    private = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    words = ["train", *baskets, "logger=wandb", "logger.offline=true", "run_dir=run"]
    program = ROOT / "examples" / "own_model" / "run.py"
    python(program, *words, WANDB_ERROR_REPORTING="false", WANDB_MODE="offline", **private).finish()
    (file,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert b"val/mae" in file.read_bytes()


def test_any_trainer_argument_passes_through(train, baskets, capsys):
    words = ["trainer.max_epochs=3", "+trainer.limit_train_batches=2", "+trainer.logger=true"]
    folder = train(*baskets[:-1], *words, "trainer.check_val_every_n_epoch=2")
    assert re.findall(r"step (\d)/6", capsys.readouterr().err) == ["4", "6"]
    assert list(folder.glob("lightning_logs/*/events.*"))
    assert metrics_of(train(*baskets, "+trainer.fast_dev_run=true"))["steps"] == 1
    assert not (
        train(*baskets, "+trainer.enable_checkpointing=false") / "checkpoints/last.ckpt"
    ).exists()


def test_hydras_own_folder_flags_and_resolvers(command, baskets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "name=${hydra:runtime.choices.optimizer}"
    command("train", *baskets, "hydra.run.dir=out/${name}", name, "trainer.max_steps=1")
    assert yaml.safe_load(Path("out/adamw/config.yaml").read_text())["name"] == "adamw"
    assert not Path("runs").exists()
    assert "job_logging" in command("train", *baskets, "--cfg", "hydra")
    words = ["+sizes.width=7", "model.width=${sizes.width}", "data.kinds=${data.eval_batch_size}"]
    config = yaml.safe_load(command("train", *baskets[:2], *words, "--cfg", "job", "--resolve"))
    assert (config["model"]["width"], config["data"]["kinds"]) == (7, 256)
    assert scatterzoo.build(*baskets, *words)[0].embedding.embedding_dim == 7


def test_info_and_a_users_own_log_messages_are_shown(python, baskets):
    program = f"""if True:
        import logging, sys
        sys.path.append({str(ROOT / "examples" / "own_model")!r})
        import baskets
        from scatterzoo.app import main
        baskets.BasketPricer.prepare = lambda *_: logging.warning("mind the gap")
        main(["train", *{baskets}, "trainer.max_steps=1", "+trainer.profiler=simple",
              "logger=none"])
        main(["train", *{baskets}, "--info", "defaults"])
    """
    output = python("-c", program).finish()
    assert "mind the gap" in output
    assert "FIT Profiler Report" in output
    assert "experiment/baskets" in output.partition("Defaults List")[2]
    assert "GPU available" not in output
