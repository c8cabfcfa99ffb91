"""Training from Python, and what a task may rely on in any loop."""

import json
import logging
import shutil
import signal
import warnings

import hydra
import pytest
import torch
import yaml
from hydra.core.hydra_config import HydraConfig
from pytorch_lightning.callbacks import LambdaCallback

import scatterzoo
from scatterzoo.app.terminal import Stopped
from scatterzoo.core import kinds, weights
from scatterzoo.core.errors import UserError
from tests.app import own_code
from tests.support import (
    Recorder,
    assert_same_tensors,
    metrics_of,
    own_trainer,
    signal_at,
    weights_of,
)

SUPERVISED = ("experiment=supervised", "model.network._target_=tests.app.own_code.Network")


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch, example):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kinds, "_defined", dict(kinds._defined))


def callers_state():
    handlers = [signal.getsignal(kind) for kind in (signal.SIGINT, signal.SIGTERM)]
    root = logging.root
    logs = root.level, list(root.handlers), root.manager.disable
    return handlers, logs, list(warnings.filters), warnings.showwarning, HydraConfig.initialized()


def test_train_gives_the_commands_run_and_leaves_the_caller_alone(baskets, trained, capsys):
    before, seen = callers_state(), []
    watch = LambdaCallback(on_train_batch_end=lambda *_: seen.append(callers_state()[0][0]))
    run = scatterzoo.train(*baskets, callbacks=[watch], logger=(logger := Recorder()))
    assert callers_state() == before
    assert set(seen) == {before[0][0]}
    assert_same_tensors(run.model.state_dict(), weights_of(trained))
    assert run.metrics["test/mae"] == metrics_of(run.folder)["test/mae"]
    assert logger.steps("val/mae") == [9, 19, 29]
    assert not run.model.training
    assert capsys.readouterr().out == ""


def test_python_gets_exceptions_and_no_exit(baskets, tmp_path, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    before = callers_state()
    with pytest.raises(UserError, match="Did you mean model.width"):
        scatterzoo.train(*baskets, "model.widht=3")
    with pytest.raises(UserError, match="model.width is 0"):
        scatterzoo.train(*baskets, "model.width=0")
    assert not list(tmp_path.iterdir())
    with signal_at(12, signal.SIGINT), pytest.raises(KeyboardInterrupt):
        scatterzoo.train(*baskets)
    with signal_at(12), pytest.raises(Stopped, match="resume="):
        scatterzoo.train(*baskets)
    assert callers_state() == before


def test_build_works_inside_a_hydra_application_and_draws_no_random_number(baskets, tmp_path):
    (tmp_path / "theirs.yaml").write_text("size: 3")
    before = torch.get_rng_state()
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        scatterzoo.build(*baskets)
        assert hydra.compose("theirs").size == 3
    assert torch.equal(torch.get_rng_state(), before)
    assert [path.name for path in tmp_path.iterdir()] == ["theirs.yaml"]


def test_a_run_on_examples_in_memory_asks_for_them_again(command, baskets):
    examples = {"train": own_code.Points(), "val": list(own_code.Points(9, seed=1))}
    run = scatterzoo.train(*SUPERVISED, "trainer.max_epochs=1", **examples)
    assert run.metrics["steps"] == 2
    again = [f"resume={run.folder}", *SUPERVISED, "trainer.max_epochs=2"]
    with pytest.raises(UserError, match=r"examples in memory.*train=\.\.\., val=\.\.\."):
        scatterzoo.train(*again)
    assert scatterzoo.train(*again, **examples).metrics["steps"] == 4
    with pytest.raises(UserError, match="examples in memory"):
        command("evaluate", f"weights={run.folder}", *SUPERVISED[1:])
    with pytest.raises(UserError, match="takes no examples in memory"):
        scatterzoo.build(*baskets, train=[1, 2])
    with warnings.catch_warnings(action="error"), pytest.raises(UserError, match="not batches"):
        scatterzoo.build(*SUPERVISED, train=torch.utils.data.DataLoader(own_code.Points()))


def test_a_task_and_data_made_by_hand_train_in_a_stock_trainer(example, command, tmp_path):
    class Centred(example.BasketPricer):
        kind = "centred"

        def prepare(self, data):
            self.head[1].bias.add_(100)

    data = example.Baskets(kinds=4, examples=20)
    model = Centred(width=3, dropout=0, **data.model_metadata)
    for _ in range(2):
        own_trainer(max_steps=1).fit(model, data)
    assert 99 < model.head[1].bias < 101
    weights.save(model, tmp_path / "m.safetensors")
    command("evaluate", f"weights={tmp_path / 'm.safetensors'}", f"run_dir={tmp_path}")
    assert 95 < metrics_of(tmp_path)["test/mae"] < 101


def test_data_that_was_encoded_for_another_model_gets_a_warning(baskets, trained):
    data = scatterzoo.build(*baskets, "data.kinds=5")[1]
    with pytest.warns(UserWarning, match="data's kinds and the model's differ"):
        own_trainer().test(scatterzoo.load(trained), data, verbose=False)


def test_weights_saved_without_their_data_can_be_evaluated(command, tmp_path):
    model, _ = scatterzoo.build("experiment=copynet")
    weights.save(type(model)(**model.hparams), tmp_path / "m.safetensors")
    words = ["experiment=copynet", "data.instances=2", "model.search.max_length=3"]
    command("evaluate", f"weights={tmp_path / 'm.safetensors'}", *words, f"run_dir={tmp_path}")
    assert metrics_of(tmp_path)["test/loss"] > 1


def test_a_subclass_without_a_kind_loads_as_itself_or_not_at_all(example, tmp_path, monkeypatch):
    class Doubled(example.BasketPricer):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    model = Doubled(width=3, dropout=0, kinds=4)
    weights.save(model, tmp_path / "m.safetensors")
    assert scatterzoo.load(tmp_path / "m.safetensors").predict([[1]]) == model.predict([[1]])
    del kinds._defined["scatterzoo.models", Doubled.kind]
    with pytest.raises(UserError, match="No model of kind.*Doubled"):
        scatterzoo.load(tmp_path / "m.safetensors")


def test_a_hook_may_be_defined_and_called_by_either_name(example):
    class Released(example.BasketPricer):
        def rate_scale(self, name):
            return 3 * super().rate_scale(name)

    class Newer(Released):
        def lr_multiplier(self, name):
            return 2 * super().lr_multiplier(name)

    model = Newer(width=3, dropout=0, kinds=4)
    assert model.rate_scale("x") == model.lr_multiplier("x") == 6
    assert model.configure_optimizers().param_groups[0]["lr"] == pytest.approx(6e-3)


def test_a_tasks_own_optimizer_and_log_resume(command, train, baskets, example, tmp_path):
    class Own(example.BasketPricer):
        kind = "own"

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.05)
            steps = self.trainer.estimated_stepping_batches
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

        def loss(self, batch):
            self.log("mine", float(self.global_step))
            return super().loss(batch)

    words = [*baskets, "model.kind=own", "trainer.log_every_n_steps=10", "trainer.max_epochs=9"]
    with signal_at(20), pytest.raises(Stopped):
        command("train", *words, f"run_dir={tmp_path}")
    scatterzoo.train(f"resume={tmp_path}", logger=(logger := Recorder()))
    assert_same_tensors(weights_of(tmp_path), weights_of(train(*words)))
    assert logger.steps("mine") == logger.values("mine") == [29]


def test_a_schedule_in_a_plain_loop_is_given_its_step_or_warns():
    words = ["experiment=copynet", "model.decoder=pointer", "model.coverage_from=2"]
    model, data = scatterzoo.build(*words)
    batch = next(iter(data.train_dataloader()))
    with pytest.warns(UserWarning, match="set_step"):
        model.loss(batch)
    for step, covering in [(1, False), (2, True)]:
        model.set_step(step)
        assert ("coverage" in model.loss(batch)) == covering
    model.set_step(5, 20)
    assert model.progress == 0.25


def test_a_scaler_that_skips_every_step_stops_the_run(baskets, example, monkeypatch):
    def loss(self, batch):
        value = self._errors(batch).float().square().mean()
        return {"loss": value + torch.sqrt(value * 0) if self.global_step >= 19 else value}

    monkeypatch.setattr(example.BasketPricer, "loss", loss)
    plugin = "_target_:pytorch_lightning.plugins.MixedPrecision,precision:16-mixed,device:cpu"
    words = [*baskets, f"+trainer.plugins=[{{{plugin}}}]", "trainer.gradient_clip_val=1"]
    assert scatterzoo.train(*words, "trainer.max_steps=19").metrics["test/mae"] < 1
    with pytest.raises(UserError, match=r"(?s)gradient is not finite at step [34]\d.*scaler.*sqrt"):
        scatterzoo.train(*words, "trainer.max_steps=200")


def test_freezing_what_starts_afresh_is_refused(baskets, trained):
    words = [*baskets, f"init_from={trained}", "data.kinds=30"]
    with pytest.raises(UserError, match="embedding.weight, which starts afresh"):
        scatterzoo.build(*words, "freeze=embedding")
    assert not scatterzoo.build(*words, "freeze=head")[0].head[1].bias.requires_grad


def test_a_shipped_name_wins_over_a_folder_that_holds_no_run(tmp_path):
    (tmp_path / "stn-mnist-rts").mkdir()
    words = ["experiment=stn", "init_from=stn-mnist-rts", "trainer.max_steps=0", "test=false"]
    run = scatterzoo.train(*words, "data.val_size=10", "data.train_size=10")
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["init_from"] == "stn-mnist-rts"
    shipped = scatterzoo.load("stn-mnist-rts").network.state_dict()
    assert_same_tensors(run.model.network.state_dict(), shipped)


def test_a_new_setting_with_its_default_changes_nothing(command, baskets, example, tmp_path):
    (tmp_path / "table").mkdir()
    rows = {"a": {"label": "A", "overrides": [*baskets[1:], "trainer.max_steps=3"]}}
    table = {"columns": [{"title": "MAE", "key": "test/mae"}], "rows": rows}
    (tmp_path / "table" / "prices.yaml").write_text(json.dumps(table))
    words = ["reproduce", "prices", baskets[0], f"--config-dir={tmp_path}"]
    printed = command(*words)
    (folder,) = tmp_path.glob("runs/reproduce/prices/*")

    class Model(example.BasketPricer):
        kind = "basket_pricer"

        def __init__(self, *, depth: int = 1, **common):
            super().__init__(**common)

    class Data(example.Baskets):
        kind = "baskets"

        def __init__(self, *, tax: float = 0.0, **common):
            super().__init__(**common)

    assert command(*words, "run=false") == printed
    shutil.rmtree(tmp_path / "results")
    command(*words)
    assert list(tmp_path.glob("runs/reproduce/prices/*")) == [folder]
    assert scatterzoo.load(folder).settings["depth"] == 1
    assert scatterzoo.train(f"resume={folder}", "trainer.max_steps=4").metrics["steps"] == 4


def test_released_config_keys_still_work(command, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "old.yaml").write_text(
        "# @package _global_\ndefaults: [copynet, _self_]\naverage: 0.5\ndata: {hide: 0.3}"
    )
    for words, expected in [
        (["experiment=copynet", "average=0.9", "data.hide=0.4"], (0.9, 0.4)),
        (["experiment=old"], (0.5, 0.3)),
        (["experiment=old", "ema_decay=0.1", "data.word_dropout=0.2"], (0.1, 0.2)),
    ]:
        config = yaml.safe_load(command("train", "--cfg", f"--config-dir={tmp_path}", *words))
        assert (config["ema_decay"], config["data"]["word_dropout"]) == expected


def test_overrides_and_interpolations_reach_what_only_a_constructor_states(command):
    def config(*words):
        return yaml.safe_load(command("train", "--cfg", *words))

    assert config("model=symmetric", "data.sizes.1=9")["data"]["sizes"] == [4, 9]
    search = config("model.search.beam_size=9")["model"]["search"]
    assert (search["beam_size"], search["n_best"]) == (9, 1)
    old = config("ema_decay=0.5", "data.hide=0.25", "model.dropout=${average}", "name=${data.hide}")
    assert (old["model"]["dropout"], old["name"]) == (0.5, 0.25)


def test_a_released_class_keeps_its_own_names_and_defaults(baskets, example, trained):
    class Model(example.BasketPricer):
        kind = "with_hooks"

        def __init__(self, *, weights: dict = {"a": 1}, form: str = "${x}", **common):  # noqa: B006
            super().__init__(**common)
            self.given, self.lr_multiplier = (weights, form), 2.0

        def loss(self, batch):
            return {**super().loss(batch), "each": torch.ones(3)}

        def validation_step(self, batch, batch_idx):
            self.log("val/own", 1.0, batch_size=1)

        def on_validation_epoch_end(self):
            pass

        def configure_callbacks(self):
            return []

        test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    class Data(example.Baskets):
        kind = "spelt_out"

        def __init__(self, *, seed: int, eval_batch_size: int, **common):
            super().__init__(seed=seed, eval_batch_size=eval_batch_size, **common)

    words = ["model.kind=with_hooks", "data.kind=spelt_out", "model.weights={b:2}"]
    run = scatterzoo.train(*baskets, *words)
    assert run.model.given == ({"b": 2}, "${x}")
    assert run.metrics["val/own"] == 1
    for key in ("val/mae", "test/mae"):
        assert run.metrics[key] == metrics_of(trained)[key]
    assert scatterzoo.build(*baskets, "data.kind=spelt_out")[1].seed == 0
