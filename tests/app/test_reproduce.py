"""``scatterzoo reproduce`` and the arithmetic of its tables."""

import json
import subprocess

import pytest
import yaml

from scatterzoo.app import results
from scatterzoo.app.reproduce import current_commit
from scatterzoo.core.errors import UserError


@pytest.fixture
def reproduce(command, baskets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("scatterzoo.app.reproduce.current_commit", lambda: "0123abc")
    (tmp_path / "table").mkdir()

    def run(*words, steps=3):
        overrides = [*baskets[1:], f"trainer.max_steps={steps}", "logger=none"]
        table = {
            "columns": [{"title": "MAE", "key": "test/mae"}],
            "rows": {
                "a": {"label": "A", "overrides": overrides, "published": 0.5},
                "b": {"label": "B", "overrides": overrides, "over": {"data.seed": [1, 2]}},
            },
        }
        (tmp_path / "table" / "prices.yaml").write_text(yaml.safe_dump(table))
        return command("reproduce", "prices", baskets[0], f"--config-dir={tmp_path}", *words)

    return run


def test_finished_runs_are_skipped_until_their_recipe_changes(reproduce, tmp_path, capsys):
    assert reproduce("run=false").count("not run") == 2
    assert "There is no folder results" in capsys.readouterr().err
    assert "B (1 of 2 runs)" in reproduce("rows=b", "data.seed=2")
    table = reproduce()
    assert capsys.readouterr().err.count("Running") == 3
    record = json.loads((tmp_path / "results/prices/a-seed0.json").read_text())
    assert f"| A | 0.5 | {record['metrics']['test/mae']:.3f} |" in table
    assert record.keys() >= {"overrides", "seed", "commit", "versions", "hardware", "metrics"}

    assert reproduce() == table
    told = capsys.readouterr().err
    assert "Running" not in told and told.count(": read from results/prices/") == 3
    reproduce("rows=a", "force=true", "trainer.devices=1")
    told = capsys.readouterr().err
    assert "a-seed0: trained now, and recorded in results/prices/a-seed0.json" in told
    assert "Resuming" not in told and "no folder" not in told
    assert len(list(tmp_path.glob("runs/reproduce/prices/a-seed0-*/model.safetensors"))) == 2
    assert reproduce("run=false", steps=4).count("not run") == 2
    assert "±" in reproduce("rows=a", "seeds=2")
    assert capsys.readouterr().err.count("Running") == 1


def test_a_page_is_updated_in_place(reproduce, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- table: prices -->\nold\n<!-- /table -->\nAfter\n")
    table = reproduce("run=false", f"update={page}")
    assert page.read_text() == f"Before\n<!-- table: prices -->\n{table}<!-- /table -->\nAfter\n"
    with pytest.raises(UserError, match="no row 'c'"):
        reproduce("rows=[a, c]")
    with pytest.raises(UserError, match="no run with data.seed=7"):
        reproduce("data.seed=7")


def record(value, reach, seed=0):
    metrics = {"m": value, "ci95/m/low": value - reach, "ci95/m/high": value + reach, "base": 9}
    metrics |= {"train_seconds": 120, "train_cpu_seconds": 60}
    return {"metrics": metrics, "seed": seed, "hardware": "an abacus"}


def test_folds_and_seeds_combine_as_worked_by_hand():
    rows = {
        "folds": results.Row("Folds", over={"f": [0, 1]}, published=1),
        "seeds": results.Row("Seeds", published=2),
        "base": results.Row("Base", like="folds", keys=["base"], published=6),
    }
    table = results.Table([results.Column("M", "m", digits=2)], rows, mean=True)
    records = {
        "folds": [[record(1, 0.6), record(3, 0.8)]],  # The reach is hypot(0.6, 0.8) / 2.
        "seeds": [[record(3, 1)], [record(5, 1, seed=1)]],
    }
    assert results.markdown(table, records).splitlines()[2:] == [
        "| Folds | 1 | 2.00 | 1.50 to 2.50 | 2.0 | 1.0 |",
        "| Seeds | 2 | 4.00 ± 1.41 | 3.00 to 5.00 | 2.0 | 1.0 |",
        "| Base | 6 | 9.00 |  |  |  |",
        "| **Mean** | 3.00 | 5.00 | 4.63 to 5.37 |  |  |",
        "",
        "Seeds 0, 1, ± their standard deviation. Times are per run, on an abacus.",
    ]


def test_a_record_is_marked_if_code_has_changed_but_not_if_only_records_have(tmp_path):
    for name in ("models/a.py", "results/a.json"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("1")
    assert current_commit(tmp_path) is None
    for words in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm a"):
        subprocess.run(["git", *words.split()], cwd=tmp_path, check=True)
    (tmp_path / "results/a.json").write_text("2")
    clean = current_commit(tmp_path)
    (tmp_path / "models/new.py").write_text("2")
    assert current_commit(tmp_path) == f"{clean}-dirty"

    table = results.Table([results.Column("M", "m")], {"a": results.Row("A")})
    for commit, marks in [(clean, 0), (current_commit(tmp_path), 2)]:
        made = record(1, 1) | {"commit": commit}
        assert results.markdown(table, {"a": [[made]]}).count("†") == marks
