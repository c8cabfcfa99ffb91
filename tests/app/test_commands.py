"""The commands, as a user meets them."""

import csv
import io
import json
import os
import re
import sys
import warnings

import pytest
import torch
import yaml

import scatterzoo
from scatterzoo.app import main
from scatterzoo.app.terminal import metric_rows
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, UserPath, check
from tests.support import ROOT, assert_same_tensors, metrics_of, weights_of


def test_help_and_list_do_not_import_torch(python):
    program = (
        "import sys; from scatterzoo.app import main; main(['--help']); main(['list']);"
        "assert not {'torch', 'hydra', 'numpy'} & set(sys.modules)"
    )
    output = python("-c", program).finish()
    for name in ("scatterzoo predict", "copynet_inflection", "stn_mnist", "symmetric_qm7"):
        assert name in output


def test_layers_and_gradflow_import_torch_alone(python):
    program = (
        "import sys, scatterzoo.layers, scatterzoo.gradflow;"
        "print(sorted({'pytorch_lightning', 'hydra', 'datasets', 'scipy'} & set(sys.modules)))"
    )
    assert python("-c", program).finish().strip() == "[]"


def test_an_install_with_torch_alone_says_what_the_rest_needs(monkeypatch, capsys):
    for name in ("app.launch", "core.weights"):
        monkeypatch.delattr(f"scatterzoo.{name}", raising=False)
        monkeypatch.delitem(sys.modules, f"scatterzoo.{name}", raising=False)
    for name in ("yaml", "safetensors"):
        monkeypatch.setitem(sys.modules, name, None)
    for function in (scatterzoo.load, scatterzoo.load_network, scatterzoo.build, scatterzoo.train):
        with pytest.raises(ModuleNotFoundError, match="run: pip install"):
            function("keyframes")
    monkeypatch.delenv("SCATTERZOO_DEBUG", raising=False)
    with pytest.raises(SystemExit):
        main(["train"])
    assert "run: pip install ." in capsys.readouterr().err


def test_a_run_fills_its_folder_and_learns(command, baskets, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = command("train", *baskets, "trainer.max_steps=200", "model.dropout=0")
    (folder,) = (tmp_path / "runs" / "baskets").iterdir()
    for name in ("config.yaml", "model.safetensors", "checkpoints/last.ckpt", "report.html"):
        assert (folder / name).is_file()
    assert list(folder.glob("tensorboard/events.*"))
    metrics = metrics_of(folder)
    assert metrics["ci95/test/mae/low"] < metrics["test/mae"] < metrics["ci95/test/mae/high"] < 0.3
    assert metrics["train_seconds"] > 0
    assert "test/mae" in table
    assert "warning" not in capsys.readouterr().err.lower()


def test_a_seed_reproduces_and_another_differs(train, baskets, trained):
    assert_same_tensors(weights_of(train(*baskets)), weights_of(trained))
    other = weights_of(train(*baskets, "seed=1"))
    assert not torch.equal(other["embedding.weight"], weights_of(trained)["embedding.weight"])


def test_loader_workers_change_nothing(train, baskets, trained):
    assert_same_tensors(weights_of(train(*baskets, "workers=1")), weights_of(trained))


def test_test_false_never_touches_the_test_set(train, baskets, example, monkeypatch):
    asked, size = set(), example.Baskets.size
    monkeypatch.setattr(example.Baskets, "size", lambda self, s: asked.add(s) or size(self, s))
    assert not any("test" in key for key in metrics_of(train(*baskets, "test=false")))
    assert asked == {"train", "val"}


def test_the_best_validation_is_kept_and_patience_stops(train, command, baskets):
    worst_is_best = ["monitor.mode=max", "scheduler=constant", "optimizer.lr=0.001"]
    folder = train(*baskets, *worst_is_best, "monitor.patience=2", "trainer.max_steps=200")
    metrics = metrics_of(folder)
    assert (metrics["best_step"], metrics["steps"]) == (10, 30)
    command("evaluate", f"weights={folder}", "split=val", f"run_dir={folder / 'again'}")
    assert metrics_of(folder / "again")["val/mae"] == metrics["val/mae"]
    command("train", f"resume={folder}")
    assert metrics_of(folder)["steps"] == 30
    command("train", f"resume={folder}", "monitor.patience=3")
    assert metrics_of(folder)["steps"] == 40


@pytest.mark.parametrize(
    ("interval", "steps"),
    [("1", [1, 2, 3]), ("0.5", [7, 14]), ("1.0", [13, 26]), ("1e1", [10, 20])],
)
def test_a_validation_interval_counts_steps_or_epochs(train, baskets, capsys, interval, steps):
    train(*baskets, f"trainer.val_check_interval={interval}", f"trainer.max_steps={steps[-1]}")
    assert [int(n) for n in re.findall(r"step +(\d+)/", capsys.readouterr().err)] == steps


def test_a_run_out_of_time_is_tested_and_can_go_on(train, command, baskets, trained):
    folder = train(*baskets, "trainer.max_time=00:00:00")
    assert metrics_of(folder)["steps"] == 0
    assert "test/mae" in metrics_of(folder)
    command("train", f"resume={folder}", "trainer.max_time=01:00:00:00")
    assert_same_tensors(weights_of(folder), weights_of(trained))


def test_another_kind_of_part_drops_the_experiments_settings_for_the_old_one(command):
    words = ["train", "--cfg", "experiment=copynet", "+optimizer.nesterov=true"]
    config = yaml.safe_load(command(*words, "optimizer=sgd", "data=inflection", "+data.rules=3"))
    assert config["optimizer"]["nesterov"]
    assert "instances" not in config["data"]
    assert config["data"]["rules"] == 3  # What the user typed stays, to be refused by name.
    config = yaml.safe_load(command("train", "--cfg", "experiment=stn", "scheduler=constant"))
    assert config["scheduler"] == {"name": "constant"}


def test_a_model_and_data_that_do_not_fit(train, baskets, example, monkeypatch):
    monkeypatch.setattr(example.Baskets, "learn_metadata", lambda self: {"classes": 3})
    with pytest.raises(UserError, match="basket_pricer model does not fit baskets data.*classes"):
        train(*baskets)


def test_a_mistake_beside_a_path_setting_is_explained():
    def read(*, path: UserPath, limit: Count): ...

    with pytest.raises(UserError, match="limit is 0"):
        check(read, {"path": "a", "limit": 0})


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        (["trainer.max_epochs=2"], 26),
        (["trainer.max_epochs=2", "trainer.accumulate_grad_batches=2"], 13),
        (["+trainer.overfit_batches=2", "trainer.val_check_interval=null"], 30),
        (["trainer.max_steps=0"], 0),
        (["trainer.max_steps=-1", "+trainer.max_epochs=3", "+experiment=baskets"], 39),
        (["trainer.precision=bf16-mixed", "logger=csv"], 30),
        (["optimizer._target_=torch.optim.LBFGS", "trainer.max_steps=2"], 2),
        (["trainer._target_=pytorch_lightning.Trainer"], 30),
        (["optimizer=sgd", "scheduler=step"], 30),
        (["optimizer=adagrad", "scheduler=linear"], 30),
        (["optimizer=adam", "scheduler=constant"], 30),
    ],
)
def test_settings_of_the_loop(train, baskets, overrides, steps):
    assert metrics_of(train(*baskets, *overrides))["steps"] == steps


def test_clipping_bounds_each_step(train, baskets):
    plain = (*baskets, "optimizer=sgd", "optimizer.lr=1", "scheduler=constant")
    start = weights_of(train(*plain, "trainer.max_steps=0"))
    moved = weights_of(train(*plain, "trainer.max_steps=1", "trainer.gradient_clip_val=0.01"))
    step = torch.cat([(moved[name] - start[name]).flatten() for name in start])
    assert step.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_the_average_follows_its_definition(train, baskets):
    plain = (*baskets, "scheduler=constant")
    first, second = (weights_of(train(*plain, f"trainer.max_steps={n}")) for n in (1, 2))
    averaged = weights_of(train(*plain, "trainer.max_steps=2", "average=0.1"))
    for name, value in averaged.items():
        torch.testing.assert_close(value, 0.1 * first[name] + 0.9 * second[name])


def test_fine_tuning_inherits_the_shape_and_reports_resizing(train, baskets, capsys):
    source = train(*baskets, "model.width=5")
    tuned = train(*baskets, f"init_from={source}", "data.kinds=30", "freeze=head")
    assert "embedding.weight is resized from [20, 5] to [30, 5]" in capsys.readouterr().err
    assert torch.equal(weights_of(tuned)["head.1.weight"], weights_of(source)["head.1.weight"])
    wider = train(*baskets, f"init_from={source}", "model.width=7")
    assert weights_of(wider)["embedding.weight"].shape == (20, 7)


def test_evaluate_gives_the_score_again_and_each_example(command, trained, tmp_path):
    output = tmp_path / "each.csv"
    command("evaluate", f"weights={trained}", f"run_dir={tmp_path}", f"output={output}")
    assert metrics_of(tmp_path)["test/mae"] == metrics_of(trained)["test/mae"]
    rows = list(csv.DictReader(output.read_text("utf-8-sig").splitlines()))
    assert [int(row["example"]) for row in rows] == list(range(101))
    mean = sum(float(row["mae"]) for row in rows) / 101
    assert mean == pytest.approx(metrics_of(trained)["test/mae"])


def test_evaluate_overwrites_neither_results_nor_its_data(command, trained, tmp_path):
    command("evaluate", f"weights={trained}", f"run_dir={tmp_path}")
    file = tmp_path / "test.csv"
    for words, message in [
        ([f"run_dir={trained}"], "holds a training run"),
        ([f"run_dir={tmp_path}"], "holds an evaluation"),
        (["trainer.precision=16"], "no effect on evaluate"),
    ]:
        with pytest.raises(UserError, match=message):
            command("evaluate", f"weights={trained}", *words)
    file.write_text("kept")
    with pytest.raises(UserError, match="would overwrite data.test"):
        command("evaluate", "weights=energy-qm7", f"data.test={file}", f"output={file}")
    assert file.read_text() == "kept"


@pytest.mark.parametrize(
    "name", ["lr=0.1", "my run", "été", "a,b", "it's (new) [1]", "back\\", "007", "true"]
)
def test_any_path_works(command, baskets, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    command("train", *baskets, "trainer.max_steps=1", "logger=none", f"run_dir={name}")
    command("train", f"resume={name}", "trainer.max_steps=2")
    command("train", *baskets, "trainer.max_steps=1", f"init_from={name}", "logger=none")
    command("evaluate", f"weights={name}", f"run_dir={name}/{name}")
    (tmp_path / f"{name}.txt").write_text("1 2\n3\n")
    command("predict", f"weights={name}", f"input={name}.txt", f"output={name}.csv")
    prices = (tmp_path / f"{name}.csv").read_text("utf-8-sig").split()[1:]
    assert list(map(float, prices)) == pytest.approx(scatterzoo.load(name).predict([[1, 2], [3]]))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("experiment=basket", "Did you mean baskets"),
        ("optimizer=adamv", "Did you mean adam"),
        ("trainer.max_step=3", "Did you mean trainer.max_steps"),
        ("max_steps=3", "Did you mean trainer.max_steps"),
        ("model.widht=3", "Did you mean model.width"),
        ("sed=1", "Did you mean seed"),
        ("+model.depth=3", "no setting model.depth"),
        ("model.width=0", "model.width is 0.*greater than or equal to 1"),
        ("model.width=wide", "model.width is 'wide'.*integer"),
        ("model.kind=basket_price", "Did you mean basket_pricer"),
        ("optimizer.lr=-1", "optimizer.lr is -1"),
        ("monitor.mode=minn", "Did you mean min"),
        ("trainer.precision=bf16-mix", "Did you mean bf16-mixed"),
        ("trainer.max_steps=null", "no end"),
        ("seed=1,2", "--multirun"),
        ("freeze=[head", "A list is written"),
        ("freeze=haed", "Did you mean head"),
        ("freeze=*", "nothing to train"),
        ("init_from=nowhere", "not a run folder"),
        ("trainer.val_check_interval=1.5", "a share of an epoch"),
        ("+trainer.max_time=90", "HH:MM:SS"),
        ("+trainer.gpus=1", "no setting trainer.gpus"),
        ("+trainer.limit_val_batches=-2", "Lightning refuses.*limit_val_batches"),
        ("trainer.strategy=ddp_spawn", "trainer.strategy=ddp,"),
        ("+callbacks.x._target_=no_such.Thing", "Cannot import callbacks.x._target_"),
        ("+callbacks.x._target_=collections.Counter", "needs a Callback"),
        ("+callbacks.x._target_=lightning.pytorch.Callback", "=pytorch_lightning.Callback"),
        ("trainer._target_=my.Trainer", "Remove trainer._target_"),
        ("+logger.save_dir=x", "no setting logger.save_dir"),
        ("model._target_=torch.nn.Identity", "experiment=supervised"),
        ("ckpt_path=last.ckpt", "resume=RUN_DIR"),
        ("monitor={metrik:val/mae}", "no setting monitor.metrik"),
        ("monitor.metric=val/mea", "Did you mean val/mae"),
        ("resume=", "resume= has no value"),
        ("data_dir=", "data_dir= has no value"),
        ("stray", "KEY=VALUE"),
        ("--seed=1", "without dashes"),
    ],
)
def test_a_mistake_gets_one_message_and_no_folder(command, baskets, tmp_path, mistake, message):
    with pytest.raises(UserError, match=message):
        command("train", *baskets, mistake, f"run_dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_a_place_that_cannot_be_written_is_refused_at_once(command, baskets, trained, tmp_path):
    (file := tmp_path / "a file").write_text("1\n")
    for words in [
        ["train", *baskets, f"run_dir={file}/run"],
        ["train", "--multirun", *baskets, f"run_dir={file}/run"],
        ["evaluate", f"weights={trained}", f"output={file}/each.csv"],
        ["predict", f"weights={trained}", f"input={file}", f"output={file}/each.csv"],
    ]:
        with pytest.raises(UserError, match="Cannot write in .*a file"):
            command(*words)


def test_main_prints_a_mistake_without_a_traceback(capsys, monkeypatch):
    monkeypatch.delenv("SCATTERZOO_DEBUG", raising=False)
    with pytest.raises(SystemExit) as stop:
        main(["trian"])
    assert stop.value.code == 2
    assert capsys.readouterr().err == "error: trian is not a command. Did you mean train?\n"


@pytest.mark.parametrize(
    ("words", "shown"),
    [(["reproduce", "rules", "run=false"], "→"), (["train", "--cfg", "name=模型"], "模型")],
    ids=["reproduce", "cfg"],
)
def test_output_is_utf8_whatever_the_code_page(monkeypatch, tmp_path, words, shown):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    main(words)
    stream.flush()
    assert shown in stream.buffer.getvalue().decode("utf-8")


def test_examples_that_all_agree_show_no_interval():
    ends = {"ci95/a/low": 0, "ci95/a/high": 0, "ci95/b/low": 1, "ci95/b/high": 3}
    rows = metric_rows({"a": 0, "b": 2, "c": 5} | ends)
    assert rows == [("a", "0", ""), ("b", "2", "1 to 3"), ("c", "5", "")]


def test_a_required_setting_is_asked_for(command):
    with pytest.raises(UserError, match="data.train"):
        command("train", "experiment=stn_images")


def test_predict_refuses_mistakes_before_writing(command, trained, tmp_path):
    source = tmp_path / "in.txt"
    source.write_text("1\n")
    for words, message in [
        ([f"input={tmp_path / 'missing'}"], "does not exist"),
        ([f"input={source}", f"output={source}"], "overwrite the input"),
        ([f"input={source}", "beam=3"], "no setting beam"),
        ([f"input={source}", "model.width=3"], "cannot change after training"),
        ([f"input={source}", "threads=0"], "threads"),
        ([], "needs weights"),
    ]:
        with pytest.raises(UserError, match=message):
            command("predict", f"weights={trained}", *words)
    assert source.read_text() == "1\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_missing_gpu_is_named(train, baskets):
    with pytest.raises(UserError, match="no cuda device"):
        train(*baskets, "trainer.accelerator=cuda")


def test_the_first_batch_check_names_a_cut(train, baskets, example, monkeypatch, capsys):
    def forward(self, items, basket, baskets):
        summed = example.scatter(self.embedding(items), basket, dim_size=baskets).detach()
        return self.head(summed).squeeze(1)

    monkeypatch.setattr(example.BasketPricer, "forward", forward)
    with warnings.catch_warnings(action="always"):
        train(*baskets)
    told = capsys.readouterr().err
    assert "gradient is not whole" in told
    assert "test_commands.py" in told
    assert "embedding.weight" in told


def test_the_report_is_self_contained_and_escapes_text(train, baskets, example, monkeypatch):
    monkeypatch.setattr(example.Baskets, "notes", lambda self: ["<script>alert(1)</script>"])
    page = (train(*baskets, "name='<b>'") / "report.html").read_text("utf-8")
    assert "<script" not in page
    assert "<b>" not in page
    assert "&lt;script&gt;" in page
    assert 'src="data:image/png;base64,iVBOR' in page
    assert "http" not in page.split("base64")[0]


def test_a_sweep_runs_each_job_once(command, baskets, trained, tmp_path):
    root = tmp_path / "a sweep"
    told = command("train", "--multirun", *baskets, "seed=0,1", "logger=none", f"run_dir={root}")
    assert told.splitlines()[-2].startswith(f"0  val/mae {metrics_of(trained)['val/mae']:.4g}  ")
    seeds = [yaml.safe_load((root / n / "config.yaml").read_text())["seed"] for n in "01"]
    assert seeds == [0, 1]
    assert_same_tensors(weights_of(root / "0"), weights_of(trained))
    with pytest.raises(UserError, match="already holds a sweep"):
        command("train", "--multirun", *baskets, "seed=2,3", f"run_dir={root}")


def test_a_sweep_can_be_corrected_and_outlives_a_bad_job(command, baskets, tmp_path, capsys):
    words = ["train", "-m", *baskets, "trainer.max_steps=1", "logger=none", f"run_dir={tmp_path}"]
    with pytest.raises(UserError, match="Did you mean model.width"):
        command(*words, "model.widht=0,4")
    capsys.readouterr()
    with pytest.raises(UserError, match="model.width is 0"):
        command(*words, "model.width=0,4")
    told = capsys.readouterr().err
    assert told.index("model.width is 0") < told.index("Job 1")
    assert metrics_of(tmp_path / "1")["steps"] == 1


def test_the_slurm_launcher_composes_and_needs_slurm(command, monkeypatch):
    import hydra

    with hydra.initialize_config_module("scatterzoo.configs", version_base="1.3"):
        words = ["hydra/launcher=slurm", "trainer=multi_gpu", "trainer.devices=4"]
        launcher = hydra.compose("config", words, return_hydra_config=True).hydra.launcher
    assert launcher._target_.endswith("SlurmLauncher")
    assert (launcher.tasks_per_node, launcher.gpus_per_node, launcher.nodes) == (4, 4, 1)
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(UserError, match="sbatch"):
        command("train", "--multirun", "hydra/launcher=slurm", "seed=0,1")


@pytest.mark.parametrize("name", sorted(p.stem for p in ROOT.glob("configs/experiment/*.yaml")))
def test_every_experiment_composes(name):
    from scatterzoo.app import config, schema
    from scatterzoo.app.request import Request
    from scatterzoo.core.optimization import Optimization

    sections = config.compose_groups(Request([f"experiment={name}"]))
    Optimization(sections["optimizer"], sections["scheduler"])
    trainer = schema.trainer(sections["trainer"])
    assert trainer.max_steps or trainer.max_epochs or sections["auto_steps"]
    metric = check(schema.Monitor, sections["monitor"])["metric"]
    assert metric is None or metric.startswith("val/")  # The last weights, or validation's choice.


def test_metrics_are_strict_json(train, baskets, example, monkeypatch):
    summarize = example.BasketPricer.summarize
    monkeypatch.setattr(
        example.BasketPricer, "summarize", lambda *a: {**summarize(*a), "odd": float("nan")}
    )
    text = (train(*baskets) / "metrics.json").read_text()
    assert json.loads(text, parse_constant=pytest.fail)["test/odd"] is None
