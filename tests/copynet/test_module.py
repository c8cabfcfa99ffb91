"""Training on a user's file, then predicting with the result."""

import copy
import csv
import io
import json
import pickle
import random
import warnings

import numpy as np
import pytest
import torch

import scatterzoo
from scatterzoo.core.errors import UserError
from scatterzoo.data.text.corpus import Corpus
from scatterzoo.models.copynet.figures import Trace, copy_figure
from scatterzoo.models.copynet.model import END
from scatterzoo.models.copynet.module import CopyTask
from scatterzoo.models.copynet.search import Hypothesis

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
    assert command("predict", f"weights={run}", "input=-", "threads=1") == expected
    with pytest.raises(UserError, match=r"Did you mean model\.search\.beam_size\?"):
        command("predict", f"weights={run}", "input=-", "beam_size=2")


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


def test_the_figures_labels_do_not_overlap():
    values = torch.eye(20).numpy()
    figure = copy_figure([Trace(["▁Ly"] * 20, ["▁warning"] * 20, values, values)] * 2)
    figure.draw_without_rendering()
    first, second = (x.get_window_extent() for x in figure.axes[0].get_xticklabels()[:2])
    assert not first.overlaps(second)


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
        monkeypatch.setattr("scatterzoo.models.copynet.generator._MOST_SCORES", 1)
        with model.network.encoder.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0]))):
            parted = model.evaluation_step(batch, final=False)
    assert sizes[:8] == [1] * 8
    for a, b in zip(parted, whole, strict=True):
        assert a["_loss"] == pytest.approx(b["_loss"], abs=1e-4)


def test_a_prefix_is_kept_whatever_its_words(model):
    assert model.predict("thank Bo", prefix="Hello,").startswith("Hello, ")
    first, second, blank = model.predict(["thank Bo", "thank Cy", ""], prefix=["Ahoy", "", "So"])
    assert (first.split()[0], second, blank) == ("Ahoy", "Thank you, Cy.", "So")
    with pytest.raises(UserError, match="one for each of the 2 inputs"):
        model.predict(["thank Bo", "thank Cy"], prefix=["a"])


def test_only_allowed_tokens_are_written(model):
    asked = []

    def allowed(source, tokens):
        asked.append((source, tokens))
        return [["Zoë"], ["then"], [","], ["<end>"]][len(tokens)]

    assert model.predict("thank Zoë", allowed_tokens=allowed) == "Zoë then,"
    assert asked[-1] == ("thank Zoë", ["Zoë", "then", ","])
    assert model.predict("thank Bo", allowed_tokens=lambda *_: None) == "Thank you, Bo."
    [found] = model.candidates("thank Bo", allowed_tokens=["Thank Bo."], n_best=3)
    assert {token for text, _ in found for token in model.tokenize(text)} <= {"Thank", "Bo", "."}
    for options in ({}, {"sample": True}):
        with pytest.warns(UserWarning, match="1 of 1 searches found no output"):
            assert model.predict("thank Bo", allowed_tokens=lambda *_: ["Qux"], **options) == ""
    with pytest.raises(UserError, match="list of strings"):
        model.predict("thank Bo", allowed_tokens=lambda *_: [4, 5])


@pytest.mark.parametrize("search", [{}, {"length_penalty": 0, "coverage_penalty": 0.3}])
def test_a_given_target_gets_the_score_that_the_search_gives_it(model, search):
    sources = ["thank Zoë", "greet Ada in Graz"]
    best = [found[0] for found in model.candidates(sources, **search)]
    scores = model.score(sources, [text for text, _ in best], **search)
    assert scores == pytest.approx([score for _, score in best], abs=1e-4)
    assert model.score(sources[0], "Zoë then", **search) < scores[0] - 1


def test_copied_tokens_name_their_source_positions(model):
    origins = [origin[:2] for origin in model.copied("swap Zoë Åsa")]
    assert origins == [("Åsa", 2), ("then", None), ("Zoë", 1)]
    [[given], []] = model.copied(["swap Zoë Åsa", ""], ["Zoë", ""])
    assert given == ("Zoë", 1, pytest.approx(1, abs=1e-4))


def test_samples_follow_the_seed_and_the_inputs_number(model):
    hot = {"sample": True, "temperature": 5.0, "max_length": 40, "seed": 1}
    with warnings.catch_warnings(action="ignore"):
        many = model.predict(["thank Bo"] * 4, **hot)
        assert len(set(many)) == 4
        assert model.predict(["thank Bo", "greet Ada in Graz", "thank Bo"], **hot)[::2] == many[::2]
        assert model.predict("thank Bo", **hot | {"seed": 2}) != many[0]


def test_every_option_of_decoding_reaches_the_command(command, run, model, tmp_path, capsys):
    (tmp_path / "in.tsv").write_bytes("swap нет да\tда\tнет then да\n".encode("cp1251"))
    (tmp_path / "allowed").write_bytes("then да нет".encode("cp1251"))
    output = command(
        *("predict", f"weights={run}", f"input={tmp_path}/in.tsv", "encoding=cp1251"),
        *("header=false", "column=1", "prefix_column=2", "target_column=3", "copied=true"),
        *(f"allowed_tokens={tmp_path}/allowed", "model.search.sample=true", "model.search.top_k=1"),
    )
    [row] = csv.DictReader(output.splitlines())
    assert (row["prediction"], row["copied"]) == ("да then нет", "2-0 1-2")
    assert float(row["target_score"]) == pytest.approx(model.score("swap нет да", "нет then да"))
    assert "source: 'column 1'; prefix: 'column 2'; target: 'column 3'" in capsys.readouterr().err


def test_a_file_is_checked_whole_before_any_of_it_is_decoded(model, tmp_path, capsys):
    (tmp_path / "in.txt").write_text("thank\tBo\n" * 1001 + "word " * 5000)
    with pytest.raises(UserError, match="line 1002"):
        model.predict_file(str(tmp_path / "in.txt"), None)
    said = capsys.readouterr()
    assert said.out == ""
    assert "header=false column=NUMBER" in said.err


def test_a_barely_trained_model_does_not_prefer_the_empty_output(build, files):
    """The right word has 0.6 and the end 0.3, until after three words the end has 0.9."""
    task, _ = build(*files)
    word, steps = task.vocabulary.ids["then"], []

    def log_probs(output, source, size, check):
        probs = torch.full((len(source), 1, size), 1e-3)
        probs[..., [word, END]] = torch.tensor([0.6, 0.3] if len(steps) < 3 else [0.01, 0.9])
        steps.append(1)
        return probs.log()

    task.network.log_probs = log_probs
    assert task.predict("thank Bo") == "then then then"
    steps.clear()
    assert task.predict("thank Bo", length_penalty=0) == ""


@pytest.mark.parametrize("encoder", ["lstm", "transformer"])
def test_long_texts_are_batched_by_their_tokens(encoder, monkeypatch):
    data = Corpus(tokens="space", batch_size=1)
    long = ("a " * 3000, "a " * 500)
    data.examples_in_memory.update(train=[long], val=[long] * 256 + [("a", "a")] * 300, test=[long])
    assert [len(ids) for ids in data.val_dataloader().sampler.batches] == [256, 44, *[18] * 14, 4]

    sizes = []

    def search(network, source, *_, **__):
        sizes.append(len(source))
        return [[Hypothesis([], 0.0, False)]] * len(source)

    monkeypatch.setattr("scatterzoo.models.copynet.generator.beam_search", search)
    task = CopyTask(**data.model_metadata, encoder=encoder)
    assert task.predict([long[0]] * 40) == [""] * 40
    assert max(sizes) == (3 if encoder == "lstm" else 1)
    assert task._generator._rows_to_force(3001, 501) == 1


def test_the_loss_by_example_is_the_mean_of_each_ones_own(build, files):
    words = ("model.decoder=pointer", "model.coverage_from=0", "model.loss_average=example")
    task, data = build(*files, *words)
    rows = [int(pick(data.lengths("val"))) for pick in (np.argmin, np.argmax)]
    both, *alone = (
        task.eval().loss(data.batch("val", ids, torch.Generator()))["loss"].item()
        for ids in (rows, rows[:1], rows[1:])
    )
    assert both == pytest.approx(sum(alone) / 2, rel=1e-5)


@pytest.mark.parametrize("copy", ["true", "false"])
def test_label_smoothing_mixes_in_the_mean_over_the_vocabulary(build, files, copy):
    task, data = build(*files, f"model.copy={copy}", "model.label_smoothing=0.2")
    batch, network = data.batch("val", [0, 1], torch.Generator()), task.eval().network
    source, target = batch["source"], batch["target"]
    words = network(source, target)[target != 0][:, : len(task.vocabulary)]
    expected = 0.8 * network.loss(source, target) - 0.2 * words.mean()
    assert task.loss(batch)["loss"].item() == pytest.approx(expected.item(), rel=1e-4)


def test_the_first_weights_of_see_et_al(build, files):
    network = build(*files, "model.decoder=pointer", "model.initialization=see")[0].network
    for tensor in (network.embedding.weight, network.decoder.generate.weight):
        assert 1e-4 < tensor.abs().max() <= 2.001e-4
    assert 0.019 < network.decoder.cell.weight_hh.abs().max() <= 0.02
    assert network.decoder.cell.bias_ih.view(4, -1).mean(1).tolist() == [0, 1, 0, 0]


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
