import codecs
import gzip
import io

import pytest

from scatterzoo.core.errors import UserError
from scatterzoo.core.text import read_lines

LINES = ["first", "", "  Café „groß“ – 5 €  ", "NA"]
TEXT = "\n".join(LINES) + "\n"
SAVED = {
    "utf-8": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-16-no-bom": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "windows-1252": TEXT.encode("cp1252"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "no-final-newline": TEXT[:-1].encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "gzip-utf-16": gzip.compress(TEXT.encode("utf-16")),
}
REFUSED = {
    "cyrillic": ("ok\nпривет мир\n".encode("cp1251"), "line 2.*Save the file as UTF-8"),
    "japanese": ("こんにちは\n".encode("shift-jis"), "line 1.*Save the file as UTF-8"),
    "mixed": ("é\n".encode() + "é\n".encode("cp1252"), "line 2.*mixes"),
    "binary": (b"ab\n\x89PNG\0\0\0\x01", "line 2.*not plain text"),
    "workbook": (b"PK\x03\x04rest", "Excel"),
    "cut-off-gzip": (gzip.compress(TEXT.encode())[:-12], "cut off"),
    "cut-off-utf-16": (TEXT.encode("utf-16")[:-1], "cut off"),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_lines(tmp_path, monkeypatch, form):
    (tmp_path / "a.txt").write_bytes(SAVED[form])
    assert list(read_lines(tmp_path / "a.txt")) == LINES

    stdin = io.TextIOWrapper(io.BytesIO(SAVED[form]))
    monkeypatch.setattr("sys.stdin", stdin)
    assert list(read_lines("-")) == LINES
    assert not stdin.closed


@pytest.mark.parametrize("form", REFUSED)
def test_what_would_be_misread_is_refused(tmp_path, form):
    data, message = REFUSED[form]
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(UserError, match=f"a.txt.*{message}"):
        list(read_lines(tmp_path / "a.txt"))


def test_windows_1252_that_shows_only_late_in_the_file(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"plain\n" * 50_000 + b"caf\xe9\n")
    assert list(read_lines(tmp_path / "a.txt"))[-1] == "café"


def test_only_line_ends_end_a_line(tmp_path):
    (tmp_path / "a.txt").write_bytes("a\u2028b\x0cc\x85d\n".encode())
    assert list(read_lines(tmp_path / "a.txt")) == ["a\u2028b\x0cc\x85d"]


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        list(read_lines(tmp_path / "nothing.txt"))
    with pytest.raises(UserError, match="is a folder"):
        list(read_lines(tmp_path))
