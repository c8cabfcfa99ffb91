import codecs
import gzip
import io
import os
import random

import pytest

from scatterzoo.core.errors import UserError
from scatterzoo.core.text import read_lines

pytestmark = pytest.mark.filterwarnings("ignore:.*taken for Windows-1252")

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
    "japanese": ("こんにちは。\n".encode("shift-jis"), "line 1.*Save the file as UTF-8"),
    "mixed": ("café\n".encode() * 20_000 + b"\xe9\n", "line 20001.*mixes"),
    "binary": (b"ab\n\x89PNG\0\0\0\x01", "line 2"),
    "nul": (b"ab\ncd\0e\n", "line 2.*not plain text"),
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
    with pytest.warns(UserWarning, match="taken for Windows-1252.*data.encoding="):
        assert list(read_lines(tmp_path / "a.txt"))[-1] == "café"


@pytest.mark.parametrize(
    ("text", "encoding", "given"),
    [
        ("こんにちは\nあい\n", "utf-16-le", None),
        ("あい\n", "utf-16-le", None),
        ("こんにちは世界", "utf-16-be", None),
        ("price\n£5\n£6\n", "utf-8", None),
        ("óþýður\n", "cp1252", None),
        ("a;b\n5 €;7 €\n", "cp1252", None),
        ("нет\n", "cp1251", "windows-1251"),
        ("こんにちは\n", "shift-jis", "shift-jis"),
        ("é\n", "utf-8-sig", "utf-8"),
    ],
    ids=range(9),
)
def test_short_texts(tmp_path, text, encoding, given):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert list(read_lines(tmp_path / "a.txt", encoding=given)) == text.splitlines()


def test_valid_utf_8_is_never_misread(tmp_path):
    rng = random.Random(0)
    for _ in range(150):
        text = "".join(rng.choices("a1 \n\x1b©®Ãé€→нあ語😀", k=rng.randrange(1, 9)))
        (tmp_path / "a.txt").write_bytes(text.encode())
        assert list(read_lines(tmp_path / "a.txt")) == text.splitlines()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_a_block_may_end_inside_a_character_or_a_line_end(tmp_path, monkeypatch, encoding, pack):
    monkeypatch.setattr("scatterzoo.core.text._BLOCK", 64)
    for shift in range(8):
        lines = ["a first line", "x" * shift + " smiles 😀😀😀😀😀 語語"] * 5
        (tmp_path / "a.txt").write_bytes(pack("\r\n".join(lines).encode(encoding)))
        assert list(read_lines(tmp_path / "a.txt")) == lines


def test_standard_input_gives_each_line_as_it_arrives(monkeypatch):
    source, sink = os.pipe()
    with os.fdopen(source) as stdin, os.fdopen(sink, "wb", buffering=0) as pipe:
        monkeypatch.setattr("sys.stdin", stdin)
        lines = read_lines("-")
        for line in ("a", "é", "語"):
            pipe.write(f"{line}\n".encode())
            assert next(lines) == line
        lines.close()


def test_an_unknown_encoding(tmp_path):
    with pytest.raises(UserError, match="no encoding 'zip'"):
        list(read_lines(tmp_path, encoding="zip"))


def test_only_line_ends_end_a_line(tmp_path):
    (tmp_path / "a.txt").write_bytes("a\u2028b\x0cc\x85d\n".encode())
    assert list(read_lines(tmp_path / "a.txt")) == ["a\u2028b\x0cc\x85d"]


def test_missing_file_and_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (tmp_path / "nothing.txt", "nothing.txt"):
        with pytest.raises(UserError, match=r"nothing\.txt does not exist") as error:
            list(read_lines(path))
        assert str(error.value).count(tmp_path.name) == 1
    with pytest.raises(UserError, match="is a folder"):
        list(read_lines(tmp_path))
