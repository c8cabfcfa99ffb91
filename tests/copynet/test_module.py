"""Training on a user's file, then predicting with the result."""

import copy
import csv
import io
import json
import pickle
import random

import pytest
import torch

import scatterzoo
from scatterzoo.core.errors import UserError
from scatterzoo.models.copynet.model import END
from scatterzoo.models.copynet.module import CopyTask

TEMPLATES = {
    "greet {0} in {1}": "Hello, {0} from {1}!",
    "thank {0}": "Thank you, {0}.",
    "swap {0} {1}": "{1} then {0}",
}
SMALL = ("model.embedding_size=16", "model.encoder_size=32", "model.hidden_size=32")


def write_pairs(path, names, count):
    rng = random.Random(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["Request", "Reply"])
        for _ in range(count):
            filled = rng.sample(names, 2)
            writer.writerow(side.format(*filled) for side in rng.choice(list(TEMPLATES.items())))
    return path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Settings for a small file whose every word fits the vocabulary, and a test of new names."""
    folder = tmp_path_factory.mktemp("pairs")
    seen = write_pairs(folder / "seen.csv", [f"Name{i}" for i in range(20)], 200)
    new = write_pairs(folder / "new.csv", ["Zoë", "O'Neil", "Мария", "東京", "007", "McKay"], 60)
    columns = ("data.source=request", "data.target=reply")
    return ("experiment=copynet_text", f"data.train={seen}", f"data.test={new}", *columns, *SMALL)


@pytest.fixture(scope="module")
def run(train, files):
    return train(*files, "trainer.max_steps=250", "optimizer.lr=0.02", "model.metrics=[bleu]")


@pytest.fixture(scope="module")
def model(run):
    return scatterzoo.load(run)


def test_it_copies_names_that_it_never_saw(run):
    figures = json.loads((run / "metrics.json").read_text())
    assert figures["test/exact_match"] >= 0.95
    assert figures["test/unknown_accuracy"] >= 0.95
    assert "Copied tokens" in (run / "report.html").read_text("utf-8")


def test_words_are_copied_as_written(model):
    assert model.predict("swap Apple apple") == "apple then Apple"
    assert model.predict(["thank ÅSA", " ", "thank NA"]) == [
        "Thank you, ÅSA.",
        "",
        "Thank you, NA.",
    ]
    assert model.predict([]) == []


def test_candidates_come_best_first(model):
    [found] = model.candidates(["thank Ada"], n_best=6)
    assert found[0].text == "Thank you, Ada."
    assert len({text for text, _ in found}) == 6
    assert [score for _, score in found] == sorted((score for _, score in found), reverse=True)


def test_lines_in_give_lines_out_in_order(command, run, tmp_path, monkeypatch):
    lines = "\ngreet Ada in Graz\n\nthank Bo\n\n"
    expected = "\nHello, Ada from Graz!\n\nThank you, Bo.\n\n"
    (tmp_path / "in.txt").write_text(lines, "utf-16")
    command("predict", f"weights={run}", f"input={tmp_path}/in.txt", f"output={tmp_path}/out.txt")
    assert (tmp_path / "out.txt").read_text() == expected
    monkeypatch.setattr("sys.stdin", io.StringIO(lines))
    assert command("predict", f"weights={run}", "input=-") == expected


def test_a_table_keeps_its_columns_and_gains_the_predictions(command, run, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n007,thank Bo\n=1+1,\n")
    arguments = ("predict", f"weights={run}", f"input={tmp_path}/in.csv")
    with pytest.raises(UserError, match="no column 'request'. Its columns are 'id', 'text'"):
        command(*arguments)
    header, first, second = csv.reader(command(*arguments, "column=text", "n_best=2").splitlines())
    assert header == ["id", "text", "prediction", "score", "prediction_2", "score_2"]
    assert first[:3] == ["007", "thank Bo", "Thank you, Bo."]
    assert second == ["'=1+1", "", "", "0.0", "", ""]


def test_limits_are_told(command, run, model, tmp_path):
    (tmp_path / "in.txt").write_text("thank Bo\n" + "word " * 5000)
    with pytest.raises(UserError, match="line 2: the source has 5,000.*model.max_source_length"):
        command("predict", f"weights={run}", f"input={tmp_path}/in.txt", f"output={tmp_path}/out")
    assert not (tmp_path / "out").exists()
    with pytest.warns(UserWarning, match="1 of 1 outputs were cut off"):
        model.predict("thank Bo", max_length=2, beam_size=1)
    with pytest.raises(UserError, match="Input 1: this model needs a string"):
        model.predict(["thank Bo", None])


def test_the_figure_marks_what_was_copied(build, files, model):
    batch = build(*files)[1].batch("test", list(range(60)), torch.Generator())
    row = next(i for i, (text, _) in enumerate(batch["text"]) if text.startswith("thank"))
    with model.evaluating():
        trace = model._generator.trace(
            *(batch[k][row] for k in ("source", "tags", "unknown")), model.search
        )
    copied = [word for word, p in zip(trace.output, trace.origin.sum(1), strict=True) if p > 0.5]
    assert copied[0] == trace.source[1]
    assert "Thank" not in copied


def test_fine_tuning_keeps_each_tokens_weights(build, files, model, tmp_path):
    other = write_pairs(tmp_path / "other.csv", ["Ada", "Name3", "Bo", "Cy"], 30)
    task, _ = build(files[0], f"data.train={other}", *files[3:])
    with torch.no_grad():
        [note] = task.load_pretrained(model)
    assert "vocabulary is resized" in note
    assert task.vocabulary.ids["Name3"] != model.vocabulary.ids["Name3"]
    new, old = (t.network.embedding.weight[t.vocabulary.ids["Name3"]] for t in (task, model))
    assert new.equal(old)
    assert task.predict("thank Name3") == "Thank you, Name3."


@pytest.mark.parametrize("decoder", ["pointer", "transformer"])
def test_the_gate_moves_to_copying_when_nothing_else_works(build, tmp_path, decoder):
    words = [" ".join(f"w{i}x{j}" for j in range(3)) for i in range(40)]
    (tmp_path / "a.csv").write_text("source,target\n" + "".join(f"{w},{w}\n" for w in words))
    settings = (f"data.train={tmp_path}/a.csv", "data.min_count=9", f"model.decoder={decoder}")
    task, data = build("experiment=copynet_text", *settings, *SMALL)
    task.network.decoder.gate.bias.data.fill_(4)
    batch = data.batch("train", list(range(8)), torch.Generator())
    optimizer, shares = torch.optim.Adam(task.parameters(), 0.01), []
    for _ in range(30):
        logged = task.loss(batch)
        optimizer.zero_grad()
        logged["loss"].backward()
        optimizer.step()
        shares.append(logged["copy_share"])
    assert shares[0] < 0.2 and shares[-1] > 0.6


@pytest.mark.parametrize(("start", "on"), [(0, True), (1, False)])
def test_coverage_starts_at_its_step(build, files, start, on):
    task, data = build(*files, "model.decoder=pointer", f"model.coverage_from={start}")
    logged = task.loss(data.batch("train", [0, 1], torch.Generator()))
    logged["loss"].backward()
    assert ("coverage" in logged) == on
    assert bool(task.network.decoder.coverage.grad.any()) == on


def test_the_metadata_alone_builds_a_task_that_reads_no_step(build, files, monkeypatch):
    data = build(*files)[1]
    monkeypatch.setattr(CopyTask, "global_step", None)
    for settings in ({}, {"decoder": "pointer", "coverage_from": 0}):
        task = CopyTask(**data.model_metadata, **settings)
        assert task.loss(data.batch("train", [0, 1], torch.Generator()))["loss"].isfinite()


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_predicts_with_its_own_network(model, how):
    other = copy.deepcopy(model) if how == "deepcopy" else pickle.loads(pickle.dumps(model))
    assert other.predict("thank Bo") == "Thank you, Bo."
    other.network.decoder.generate.bias.data[END] = 1e3
    assert (other.predict("thank Bo"), model.predict("thank Bo")) == ("", "Thank you, Bo.")


def test_long_texts_are_evaluated_a_few_at_a_time(build, files, model, monkeypatch):
    data, sizes = build(*files)[1], []
    batch = data.batch("test", list(range(8)), torch.Generator())
    with model.evaluating():
        whole = model.evaluation_step(batch, final=False)
        monkeypatch.setattr("scatterzoo.models.copynet.module._MOST_SCORES", 1)
        with model.network.encoder.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0]))):
            parted = model.evaluation_step(batch, final=False)
    assert sizes[:8] == [1] * 8
    for a, b in zip(parted, whole, strict=True):
        assert a["_loss"] == pytest.approx(b["_loss"], abs=1e-4)


@pytest.fixture(scope="module")
def inflector():
    return scatterzoo.load("inflection-english")


def test_the_shipped_model_takes_tags_in_every_form(inflector):
    inputs = [("scatter", "V;PST"), "scatter\tV;PST", "scatter V;PST", "scatter\t\tV; PST"]
    assert inflector.predict(inputs) == ["scattered"] * 4
    assert inflector.predict(["copy V;3;SG;PRS", ""]) == ["copies", ""]


def test_missing_and_unknown_tags_are_told(inflector):
    with pytest.raises(UserError, match="Input 0: this model needs a source and then its tags"):
        inflector.predict(["walk"])
    with pytest.raises(UserError, match="knows none of the tags 'past'.* PST "):
        inflector.predict(["walk past"])
    with pytest.warns(UserWarning, match=r"never saw were ignored: \[DU\]"):
        assert inflector.predict("walk V;PST;DU") == "walked"
