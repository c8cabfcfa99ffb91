"""The data sets, and users' files in each form."""

import gzip
import json
import multiprocessing
import pickle
import re
import sys
import warnings

import pytest
import torch

import scatterzoo
from scatterzoo.app import building, config, schema
from scatterzoo.app.request import Request
from scatterzoo.core.errors import UserError
from scatterzoo.core.evaluation import still_improving
from scatterzoo.data.text.columns import read_columns
from scatterzoo.data.text.corpus import Corpus
from scatterzoo.data.text.inflection import Inflection
from tests.copynet.conftest import tokenizer
from tests.support import TINY, assert_same_tensors, metrics_of, weights_of

ROWS = [(f"greet Name{i}", f"Hello, Name{i}!") for i in range(27)]
ROWS += [("NA", "null"), ("007", "1e5"), ("café; crème", "été")]


def texts(data, split):
    batch = data.batch(split, list(range(data.size(split))), torch.Generator())
    return [(s, r[0]) for (s, _), r in zip(batch["text"], batch["references"], strict=True)]


def write_tsv(path, rows=ROWS, header=("source", "target")):
    path.write_text("".join("\t".join(row) + "\n" for row in [header, *rows]), "utf-8")
    return path


def write_as(form, folder):
    """Returns the value of ``data.train``."""
    records = [{"source": source, "target": target} for source, target in ROWS]
    path = folder / f"pairs.{form}"
    if form == "tsv":
        write_tsv(path)
    elif form == "csv":
        lines = ["Greetings", "", "Target ;Source", *(f'"{t}";"{s}"' for s, t in ROWS)]
        path.write_bytes("\r\n".join(lines).encode("cp1252"))
    elif form == "jsonl.gz":
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    elif form == "parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        for name, column in zip(("a.txt", "b.txt"), zip(*ROWS, strict=True), strict=True):
            (folder / name).write_text("\n".join(column), "utf-16")
        return f"[{folder}/a.txt,{folder}/b.txt]"
    return path


@pytest.fixture
def corpus(build):
    return lambda train, *more: build("experiment=copynet_text", f"data.train={train}", *more)[1]


@pytest.mark.parametrize("form", ["tsv", "csv", "jsonl.gz", "parquet", "parallel"])
def test_every_form_of_file_gives_the_same_text(corpus, tmp_path, form):
    place = write_as(form, tmp_path)
    assert texts(corpus(place, f"data.val={place}", f"data.test={place}"), "train") == ROWS


SWAPPED = [(target, source) for source, target in ROWS]
NUMBERED = [(str(i), *row) for i, row in enumerate(ROWS)]


def read(path, rows, header, /, **settings):
    """With no header, the first row takes its place."""
    write_tsv(path, *((rows, header) if header else (rows[1:], rows[0])))
    return Corpus(train=str(path), val=False, **settings)


@pytest.mark.parametrize(
    ("rows", "header", "settings", "column"),
    [
        (ROWS, None, {"header": False}, "column 1"),
        (SWAPPED, None, {"header": False, "source": 2, "target": 1}, "column 2"),
        (SWAPPED, None, {"header": False, "source": 2}, "column 2"),
        (NUMBERED, None, {"header": False}, "column 2"),
        (NUMBERED, ("", "ask", "the reply"), {"source": 2, "target": 3}, "ask"),
        (ROWS, ("0", "1"), {"source": 0, "target": 1}, "0"),
    ],
    ids=["bare", "numbers", "one_number", "row_numbers", "header_and_numbers", "numbers_as_names"],
)
def test_columns_are_found_by_number(tmp_path, rows, header, settings, column):
    data = read(tmp_path / "a.tsv", rows, header, **settings)
    assert texts(data, "train") == ROWS
    assert data.model_metadata["columns"] == [column]
    assert f"source: {column!r}; target: " in data.notes()[0]
    assert ("left out: 'column 1'" in data.notes()[0]) == (rows is NUMBERED)


@pytest.mark.parametrize(
    ("rows", "header", "settings", "message"),
    [
        (ROWS, None, {}, "no column 'source'.*data.header=false"),
        (ROWS, None, {"source": 1, "target": 2}, "seems to have no header.*data.header=false"),
        (ROWS, ("source", "target"), {"header": False}, "starts with a header"),
        (ROWS, None, {"header": False, "source": 0}, "data.source=0 is no column.* from 1 to 2"),
        (NUMBERED, None, {"header": False, "source": 1, "target": 2}, "only numbers the rows"),
        ([row[:2] for row in NUMBERED], None, {"header": False}, "data.source=NUMBER"),
        ([(*row, "x") for row in ROWS], None, {"header": False}, "3 could be the source"),
    ],
    ids=["no_header", "numbers", "header", "zero", "row_numbers", "one_text", "three_texts"],
)
def test_a_table_with_two_readings_is_refused(tmp_path, rows, header, settings, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.tsv", rows, header, **settings).size("train")


@pytest.mark.parametrize("header", [None, True])
def test_a_pair_of_words_taken_for_a_header_is_pointed_out(tmp_path, header):
    (path := tmp_path / "a.tsv").write_text("walk\twalked\ngo\twent\n", "utf-8")
    options = {"header": header, "delimiter": None, "encoding": None}
    found = read_columns(path, {"source": "1", "target": "2"}, {"header": "data.header"}, **options)
    assert ("set data.header=false" in found.note) == (header is None)


def test_lists_that_were_printed_into_cells_get_a_note(tmp_path):
    rows = [(str(["a", "b"]), "b a"), (str(["c"]), "c")]
    data = read(tmp_path / "a.tsv", rows, ("source", "target"))
    assert texts(data, "train") == rows
    assert "The source's lists are read as text" in data.notes()[0]


def test_the_encoding_applies_to_tables_and_parallel_files(tmp_path):
    for name, text in {"a.csv": "source,target\nнет,да", "a": "нет", "b": "да"}.items():
        (tmp_path / name).write_bytes(text.encode("cp1251"))
    for place in (str(tmp_path / "a.csv"), [tmp_path / "a", tmp_path / "b"]):
        assert texts(Corpus(train=place, val=False, encoding="cp1251"), "train") == [("нет", "да")]


def test_geo880_has_its_own_test_split(build, data_dir):
    if not (data_dir / "geo880").is_dir():
        pytest.skip(f"{data_dir / 'geo880'} is missing")
    task, data = build("experiment=copynet_geo880")
    assert (data.size("train") + data.size("val"), data.size("test")) == (600, 280)
    assert {"$0", "loc:t"} < set(task.vocabulary.tokens)


def test_a_run_on_every_row_with_a_tokenizer_needs_neither_file_again(
    train, command, tmp_path, capsys
):
    (file := tmp_path / "tokenizer.json").write_text(tokenizer(), "utf-8")
    path = write_tsv(tmp_path / "a.tsv", ROWS[1:], ROWS[0])
    run = train(
        *("experiment=copynet_text", f"data.train={path}", "data.header=false", "data.val=false"),
        *(f"data.tokenizer={tmp_path}", "auto_steps=3", "data.batch_size=4", "model.metrics=[]"),
        *(f"model.{part}_size=8" for part in ("embedding", "encoder", "hidden")),
        *("model.search.max_length=3", "trainer.log_every_n_steps=1", "optimizer.lr=0.05"),
    )
    assert "step 10/16  train/loss" in capsys.readouterr().err
    assert metrics_of(run)["steps"] == 16, "two epochs of 30 rows"
    assert not [key for key in metrics_of(run) if key.startswith(("val/", "test/"))]
    assert "max_steps: 16" in (run / "config.yaml").read_text("utf-8")
    file.unlink()
    before = weights_of(run)
    command("train", f"resume={run}")
    assert_same_tensors(weights_of(run), before)

    model = scatterzoo.load(run)
    assert model.tokenize("greeting Name1") == [" greet", "ing", " Name", "1"]
    assert "subwords" not in model.hparams_initial
    with warnings.catch_warnings(action="ignore"):
        model.predict_file(str(path), str(tmp_path / "out.jsonl"))
        model.predict_file(str(write_as("parquet", tmp_path)), str(tmp_path / "named.jsonl"))
    for name in ("out.jsonl", "named.jsonl"):
        assert len((tmp_path / name).read_text("utf-8").splitlines()) == 30
    with pytest.raises(UserError, match="no test data. Set data.test=FILE"):
        command("evaluate", f"weights={run}")


@pytest.mark.parametrize(
    ("words", "steps", "interval"),
    [
        ([], 800 * 3, 240),
        (["trainer.accumulate_grad_batches=8"], 800 * 1.5, 200),
        (["trainer.max_steps=5000"], 5000, 500),
        (["trainer.max_epochs=1000", "trainer.val_check_interval=null"], 27_000, None),
    ],
    ids=["auto", "accumulated", "steps", "epochs"],
)
def test_the_length_comes_from_the_data_unless_it_is_given(words, steps, interval):
    request = Request(["experiment=copynet_text", "monitor.metric=val/loss", *words])
    run = schema.run(config.compose(request, given=["train"]))
    data = held(Corpus(batch_size=1), train=ROWS[:27], val=ROWS, test=ROWS)
    trainer = building.sized(run, data).trainer
    assert (building.length(trainer, data), trainer.val_check_interval) == (steps, interval)
    assert run.monitor.mode == "min"


@pytest.mark.parametrize(
    ("matches", "losses", "said"),
    [
        ([0.1, 0.3, 0.5, 0.7], [], "val/match was still improving at the end, from 0.5 to 0.7"),
        ([0.1, 0.7, 0.8, 0.81], [4, 3, 2, 1], ""),
        ([0.1, 0.9, 0.5, 0.7], [], ""),
        ([0.1], [4, 3, 2, 1], "train/loss was still improving at the end, from 2 to 1"),
        ([], [4, 0.1, 0.02, 0.01], ""),
        ([], [], ""),
    ],
    ids=["rising", "level", "past_its_best", "one_validation", "converged", "no_steps"],
)
def test_a_run_that_was_still_improving_is_told(matches, losses, said):
    curves = {"val/match": list(enumerate(matches, 1)), "train/loss": list(enumerate(losses, 1))}
    assert "".join(still_improving(curves, "val/match", "max")).partition(" by step")[0] == said


def test_held_out_splits_share_no_source_and_ignore_the_files_order(corpus, tmp_path):
    rows = ROWS + [(source, "again") for source, _ in ROWS]
    data = corpus(write_tsv(tmp_path / "a.tsv", rows))
    sources = {s: {source for source, _ in texts(data, s)} for s in ("train", "val", "test")}
    assert [len(part) for part in sources.values()] == [24, 3, 3]
    assert len(set.union(*sources.values())) == 30
    assert "With no data.val, 6 of the 60 training examples" in data.notes()[1]
    backwards = write_tsv(tmp_path / "b.tsv", rows[::-1])
    other = corpus(backwards, f"data.test={backwards}", "seed=5")
    assert sorted(texts(other, "val")) == sorted(texts(data, "val"))


def test_held_out_splits_are_those_of_the_first_release(corpus):
    data = corpus(TINY / "copynet.tsv")
    val, test = ([source for source, _ in texts(data, split)] for split in ("val", "test"))
    assert val == ["greet Di in Oslo", "greet Flo in Oslo", "greet Gus in Pune"]
    assert test == ["greet Cy in Lima", "greet Gus in Lima", "thank Bo"]


def test_word_dropout_is_also_called_hide(corpus):
    assert corpus(TINY / "copynet.tsv", "data.hide=0.7").word_dropout == 0.7


def test_blank_targets_are_counted_and_nothing_else_is_refused(corpus, tmp_path):
    data = corpus(write_tsv(tmp_path / "a.tsv", [*ROWS, ("hush", "")]))
    assert "1 of 31 targets in the training data are blank." in data.notes()
    with pytest.raises(UserError, match="line 31: the target is blank, as are all 30"):
        corpus(write_tsv(tmp_path / "b.tsv", [(source, "") for source, _ in ROWS]))


def test_truncation_is_counted(corpus, tmp_path):
    data = corpus(write_tsv(tmp_path / "a.tsv"), "data.truncate_source=2", "data.truncate_target=3")
    assert "1 of 30 sources in the training data were cut to 2 tokens" in data.notes()[1]
    assert "27 of 30 targets" in data.notes()[2]
    assert data.batch("train", list(range(24)), torch.Generator())["source"].shape == (24, 3)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.source=text", "no column 'text'. Its columns are 'source', 'target'"),
        ("data.max_source_length=2", "line 31: the source has 3 tokens.*data.max_source_length"),
        ("data.max_target_length=3", "line 2: the target has 4 tokens.*data.truncate_target"),
        ("data.train=folder/missing.csv", "missing.csv does not exist"),
        ("model.encoder_size=7", "encoder_size must be even"),
    ],
    ids=["column", "source", "target", "file", "size"],
)
def test_mistakes_are_explained(build, tmp_path, setting, message):
    train = [] if "train" in setting else [f"data.train={write_tsv(tmp_path / 'a.tsv')}"]
    with pytest.raises(UserError, match=message):
        build("experiment=copynet_text", *train, setting)


def test_too_few_examples_and_uneven_parallel_files_are_refused(corpus, tmp_path):
    with pytest.raises(UserError, match="2 different sources, too few"):
        corpus(write_tsv(tmp_path / "a.tsv", ROWS[:2]))
    with pytest.raises(UserError, match="0 different sources"):
        corpus(write_tsv(tmp_path / "none.tsv", []))
    (tmp_path / "b.txt").write_text("one\ntwo\n")
    with pytest.raises(UserError, match="a.tsv, line 3 has no partner"):
        corpus(f"[{tmp_path}/a.tsv,{tmp_path}/b.txt]")


def test_the_summariser_trains_on_articles_shaped_like_cnn_dailymail(train, monkeypatch):
    import datasets

    def load_dataset(name, subset, **_):
        assert (name, subset) == ("abisee/cnn_dailymail", "3.0.0")
        articles = {
            "article": [f"(CNN) -- Town{i} opened a bridge. " * 4 for i in range(5)],
            "highlights": [f"Town{i} has a bridge .\nIt is open ." for i in range(5)],
            "id": [str(i) for i in range(5)],
        }
        parts = dict.fromkeys(("train", "validation", "test"), datasets.Dataset.from_dict(articles))
        return datasets.DatasetDict(parts)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    run = train(
        "experiment=pointer_cnndm_paper",
        *(f"model.{part}_size=8" for part in ("embedding", "encoder", "hidden", "attention")),
        *("trainer.max_steps=3", "model.coverage_from=2", "data.truncate_source=20"),
        *("model.search.min_length=4", "model.search.max_length=8"),
    )
    figures = json.loads((run / "metrics.json").read_text())
    assert {"test/rouge1", "test/rouge2", "test/rougeL"} <= set(figures)
    assert "left out: &#39;id&#39;" in (run / "report.html").read_text("utf-8")
    assert "5 of 5 sources" in (run / "report.html").read_text("utf-8")


def test_a_data_set_with_nested_columns_and_no_validation_split(corpus, monkeypatch):
    import datasets

    rows = datasets.Dataset.from_list([{"pair": {"en": s.split(), "de": t}} for s, t in ROWS])
    parts = datasets.DatasetDict(train=rows, test=rows.select([0]))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: parts)
    data = corpus("owner/name", "data.source=pair.en", "data.target=pair.de")
    assert texts(data, "test") == ROWS[:1]
    assert sorted(texts(data, "train") + texts(data, "val")) == sorted(ROWS)
    with pytest.raises(UserError, match="Its columns are .*'pair.en'"):
        corpus("owner/name")


def test_rule_instances_follow_their_rules(build):
    _, data = build("experiment=copynet_rules", "data.rules=5", "data.instances=60")
    assert [data.size(split) for split in ("train", "val", "test")] == [150, 10, 150]
    train, test = texts(data, "train"), texts(data, "test")
    assert not set(train) & set(test)
    lengths = [(len(source.split()), len(target.split())) for source, target in test]
    rules = [lengths[i : i + 30] for i in range(0, 150, 30)]
    for rule, copies in zip(rules, (0, 1, 2, None, 1), strict=True):
        assert len({source for source, _ in rule}) > 5
        assert all(6 <= source <= 50 and 5 <= target <= 50 for source, target in rule)
        if copies is not None:  # What is left after the variables is the rule's own length.
            assert len({target - copies * source for source, target in rule}) == 1


@pytest.mark.parametrize("header", ["", "Tags,Lemma,Form\n"], ids=["bare", "header"])
def test_inflection_reads_a_users_own_file(build, tmp_path, header):
    line = "V;PST,walk{0},walk{0}ed\n" if header else "walk{0}\twalk{0}ed\tV;PST\n"
    (tmp_path / "verbs").write_text(header + "".join(map(line.format, "abcdefghij")))
    task, data = build("experiment=copynet_inflection", f"data.train={tmp_path}/verbs")
    assert {"[V]", "[PST]"} < set(task.vocabulary.tokens)
    assert data.size("train") == 8
    assert re.fullmatch(r"(walk.) \1ed", " ".join(texts(data, "test")[0]))


def test_an_unknown_language_gets_the_nearest(build):
    with pytest.raises(UserError, match="Did you mean german"):
        build("experiment=copynet_inflection", "data.language=germn")


def test_e2e_gathers_all_references_of_each_test_input(build, data_dir, tmp_path):
    path = data_dir / "e2e" / "testset_w_refs.csv"
    if not path.is_file():
        pytest.skip(f"{path} is missing")
    (tmp_path / "e2e").mkdir()
    (tmp_path / "e2e" / "trainset.csv").write_text("mr,ref\nname[A],It is A.\n")
    _, data = build("experiment=pointer_e2e", f"data_dir={tmp_path}", f"data.test={path}")
    references = data.batch("test", list(range(data.size("test"))), torch.Generator())["references"]
    assert (len(references), sum(map(len, references))) == (630, 4693)


def test_a_corpus_stays_on_disk_and_leaves_no_file_behind(corpus, tmp_path):
    import pyarrow as pa

    rows = [(f"row{i} " + "x" * 2000, "y") for i in range(1500)]  # 3 MB
    path, before = write_tsv(tmp_path / "a.tsv", rows), pa.total_allocated_bytes()
    data = corpus(path, f"cache_dir={tmp_path}/cache")
    assert pa.total_allocated_bytes() - before < 300_000
    assert not list((tmp_path / "cache").iterdir())
    assert texts(pickle.loads(pickle.dumps(data)), "val") == texts(data, "val")


@pytest.mark.skipif(sys.platform == "win32", reason="there a worker gets a copy")
def test_a_spawned_process_maps_the_corpus(corpus, tmp_path):
    rows = [(f"row{i} " + "x" * 2000, "y") for i in range(500)]  # 1 MB
    data = corpus(write_tsv(tmp_path / "a.tsv", rows), "data.max_vocabulary=9")
    expected, sent = texts(data, "val"), []

    class Measured:
        def __reduce__(self):  # Called while the process is being spawned.
            sent.append(pickle.dumps(data))
            return pickle.loads, (sent[0],)

    check = "assert data._split('val')['source'][:] == sources"
    scope = {"data": Measured(), "sources": [source for source, _ in expected]}
    process = multiprocessing.get_context("spawn").Process(target=exec, args=(check, scope))
    process.start()
    process.join()
    assert process.exitcode == 0
    assert len(sent[0]) < 50_000


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, number):
        return ROWS[number]


def held(data, **splits):
    data.examples_in_memory.update(splits)
    return data


@pytest.mark.parametrize("form", ["pairs", "dicts", "torch", "datasets", "frame", "nested"])
def test_examples_in_memory_are_read_and_split_as_a_file_is(tmp_path, form):
    import datasets
    import pandas as pd

    records = [{"Ask": source, "reply": target, "id": 1} for source, target in ROWS]
    examples = {
        "pairs": ROWS,
        "dicts": records,
        "torch": Rows(),
        "datasets": datasets.Dataset.from_list(records),
        "frame": pd.DataFrame(records),
        "nested": [{"pair": {"en": s.split()}, "reply": t} for s, t in ROWS],
    }[form]
    data = held(
        Corpus(source="pair.en" if form == "nested" else "ask", target="reply"), train=examples
    )
    file = Corpus(train=str(write_tsv(tmp_path / "a.tsv")))
    for split in ("train", "val", "test"):
        assert texts(data, split) == texts(file, split)


def test_splits_in_memory_mix_with_files(tmp_path):
    path = str(write_tsv(tmp_path / "a.tsv", ROWS[:5]))
    data = held(Corpus(test=path), train=ROWS[5:], val=[(7, 7.5)])
    assert [texts(data, s) for s in ("train", "val", "test")] == [
        ROWS[5:],
        [("7", "7.5")],
        ROWS[:5],
    ]


@pytest.mark.parametrize("form", ["triples", "dicts"])
def test_tags_in_memory_reach_the_model(form):
    triples = [(source, target, ["formal", "short"]) for source, target in ROWS] + [
        ("a", "b", None)
    ]
    dicts = [dict(zip(("source", "target", "tags"), triple, strict=True)) for triple in triples]
    data = (
        held(Corpus(), train=triples)
        if form == "triples"
        else held(Corpus(tags="tags"), train=dicts)
    )
    assert data.model_metadata["columns"] == ["source", "tags"]
    assert {"[formal]", "[short]"} < set(data.model_metadata["vocabulary"])
    assert data.settings["tags"] == "tags", "evaluating on a table must read its tags"


def test_inflection_takes_examples_in_memory():
    verbs = [(f"walk{c}", f"walk{c}ed", "V;PST") for c in "abcdefghij"]
    data = held(Inflection(), train=verbs, test=[{"lemma": "go", "form": "went", "tags": "V;PST"}])
    assert [data.size(split) for split in ("train", "val", "test")] == [9, 1, 1]
    assert texts(data, "test") == [("go", "went")]
    with pytest.raises(UserError, match=r"train\[0\].*Give a tuple \(lemma, form, tags\)"):
        held(Inflection(), train=[("go", "went")]).size("train")


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ("ab", r"is 'ab'. Give a tuple \(source, target\)"),
        (("a", "b", "c", "d"), "Give a tuple"),
        (("a", None), "the target is None. Give a string"),
        ({"source": float("nan"), "target": "b"}, "the source is nan"),
        ({"source": "a", "targets": "b"}, "has no key 'target'. Did you mean targets"),
        (("a " * 5000, "b"), "the source has 5,000 tokens"),
    ],
    ids=["text", "four", "none", "nan", "key", "long"],
)
def test_a_bad_example_in_memory_is_named(example, message):
    with pytest.raises(UserError, match=rf"train\[1\].*{message}"):
        held(Corpus(), train=[ROWS[0], example]).size("train")
