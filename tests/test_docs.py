"""The manual's snippets and examples run, its links lead somewhere, and its tables are current."""

import json
import re
import runpy

import pytest

from scatterzoo.app.results import DIRTY
from tests.support import ROOT

PAGES = sorted(
    path.relative_to(ROOT).as_posix()
    for path in [
        ROOT / "README.md",
        *ROOT.glob("docs/**/*.md"),
        *ROOT.glob("scatterzoo/weights/*.md"),
    ]
)
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def read(page):
    return (ROOT / page).read_text("utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in read(page)])
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "snippet"}
    for number, block in enumerate(FENCE.finditer(read(page))):
        if block[1] == "python":
            file = tmp_path / f"snippet{number}.py"
            file.write_text(block[2], "utf-8")
            exec(compile(block[2], file, "exec"), namespace)


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_examples_run_and_print(name, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [name])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert capsys.readouterr().out.strip()


def anchors(text):
    headings = re.findall(r"^#+ (.+)$", FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target.read_text("utf-8")), link


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("configs/table/*.yaml")))
def test_each_table_stands_once_and_is_what_reproduce_prints(name, command):
    pattern = re.compile(f"^<!-- table: {name} -->\n(.*?)<!-- /table -->", re.DOTALL | re.MULTILINE)
    pasted = [table for page in PAGES for table in pattern.findall(read(page))]
    assert pasted == [command("reproduce", name, "run=false", f"results_dir={ROOT / 'results'}")]


def test_every_record_comes_from_a_clean_commit():
    commits = {
        path.relative_to(ROOT).as_posix(): json.loads(path.read_text("utf-8"))["commit"]
        for path in ROOT.glob("results/*/*.json")
    }
    assert commits
    unclean = [name for name, commit in commits.items() if not commit or commit.endswith(DIRTY)]
    assert not unclean, "Commit the code, then make these again with `reproduce TABLE force=true`."
