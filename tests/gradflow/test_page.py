"""The reports printed in the manual are the ones that its snippets print."""

import linecache
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(("page", "reports"), [("missing-gradient.md", 5), ("gradflow.md", 4)])
def test_printed_output_is_real(page, reports, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```(python|text)\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    namespace = {"__name__": "__main__"}
    for language, body in blocks:
        if language == "python":
            capsys.readouterr()
            Path("example.py").write_text(body, "utf-8")
            exec(compile(body, str(Path("example.py").absolute()), "exec"), namespace)
            linecache.clearcache()
        else:
            assert capsys.readouterr().out.strip() == body.strip()
    assert sum(language == "text" for language, _ in blocks) == reports
