"""The data sets, and users' files in each form."""

import gzip
import json
import pickle
import re

import pytest
import torch

from scatterzoo.core.errors import UserError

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


def test_held_out_splits_share_no_source_and_ignore_the_files_order(corpus, tmp_path):
    rows = ROWS + [(source, "again") for source, _ in ROWS]
    data = corpus(write_tsv(tmp_path / "a.tsv", rows))
    sources = {s: {source for source, _ in texts(data, s)} for s in ("train", "val", "test")}
    assert [len(part) for part in sources.values()] == [24, 3, 3]
    assert len(set.union(*sources.values())) == 30
    assert "With no data.val, 6 of the 60 training examples" in data.notes()[0]
    backwards = write_tsv(tmp_path / "b.tsv", rows[::-1])
    other = corpus(backwards, f"data.test={backwards}", "seed=5")
    assert sorted(texts(other, "val")) == sorted(texts(data, "val"))


def test_truncation_is_counted(corpus, tmp_path):
    data = corpus(write_tsv(tmp_path / "a.tsv"), "data.truncate_source=2", "data.truncate_target=3")
    assert "1 of 30 sources in the training data were cut to 2 tokens" in data.notes()[0]
    assert "27 of 30 targets" in data.notes()[1]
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
