"""Turn a user's text file into lines, however it was saved."""

from __future__ import annotations

import codecs
import gzip
import io
import math
import os
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from scatterzoo.core.errors import UserError

__all__ = ["read_lines"]

STANDARD_INPUT = "-"

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_BLOCK = 2**16
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"%PDF-": "a PDF",
}
_SETTING = "data.encoding= (encoding= in predict)"
_ADVICE = f"Save the file as UTF-8, or name its encoding with {_SETTING}."
_IF_WRONG = f"If it is damaged UTF-8, mend it; for another encoding, set {_SETTING}."


def display_name(path: str | os.PathLike[str]) -> str:
    """Return what messages call the file."""
    return "standard input" if str(path) == STANDARD_INPUT else str(path)


def looked_in(path: str | os.PathLike[str]) -> str:
    """Return where a missing file was sought, for its message. An absolute path says it itself."""
    return "" if Path(path).is_absolute() else f" (looked in {Path.cwd()})"


def read_lines(path: str | os.PathLike[str], *, encoding: str | None = None) -> Iterator[str]:
    """Yield the lines of a text file one at a time, without their line ends.

    The file may be gzipped, and have any line ends. Empty lines are kept, so the n-th item is
    line n.

    Args:
        path: The file, or ``"-"`` for standard input.
        encoding: Any that Python knows. None: UTF-8, UTF-16, UTF-32 or Windows-1252, as detected.
    """
    name = display_name(path)
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise UserError(f"There is no encoding {encoding!r}. Name one such as cp1251.") from None
    if str(path) == STANDARD_INPUT and not hasattr(sys.stdin, "buffer"):
        yield from (line.rstrip("\r\n") for line in sys.stdin)  # A notebook's is already text.
        return
    try:
        with ExitStack() as stack:
            lines = _decode(_blocks(_open(path, stack), name), encoding, name)
            for number, line in enumerate(lines, 1):
                if "\0" in line:
                    raise UserError(
                        f"{name}, line {number}: a NUL character, so this is not plain text, or is "
                        f"cut off. {_ADVICE}"
                    )
                yield line.removeprefix("\ufeff")
    except FileNotFoundError:
        raise UserError(f"{name} does not exist{looked_in(path)}.") from None
    except IsADirectoryError:
        raise UserError(f"{name} is a folder; give the path of a file.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise UserError(f"{name} is cut off or damaged ({error}). Get it again.") from None
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror or error}.") from None


def _open(path: str | os.PathLike[str], stack: ExitStack) -> io.BufferedIOBase:
    if str(path) == STANDARD_INPUT:
        # The raw stream gives what has arrived without waiting for more, and has no lock that a
        # thread blocked on it would hold while Python exits.
        source: Any = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
        stream = io.BufferedReader(source)
        stack.callback(stream.detach)
    else:
        stream = stack.enter_context(Path(path).expanduser().open("rb"))
    if stream.peek(2).startswith(b"\x1f\x8b"):
        return stack.enter_context(gzip.GzipFile(fileobj=stream))
    return stream


def _blocks(stream: io.BufferedIOBase, name: str) -> Iterator[bytes]:
    """The bytes as they arrive, cut only between characters, and then an empty block."""
    first = True
    while block := bytearray(stream.read1(_BLOCK)):
        if isinstance(stream, gzip.GzipFile):  # It gives any number of bytes; UTF-32 needs fours.
            block += stream.read(-len(block) % 4)
        while block[-1] not in b"\r\n" and not block[-2:].isascii() and (more := stream.read(4)):
            block += more
        for signature, kind in _NOT_TEXT.items() if first else ():
            if block.startswith(signature):
                raise UserError(f"{name} is {kind}, not text. Save it as CSV or plain text.")
        first = False
        yield bytes(block)
    yield b""


def _decode(blocks: Iterable[bytes], encoding: str | None, name: str) -> Iterator[str]:
    """Plain ASCII reads alike in UTF-8 and Windows-1252, so the first other block decides."""
    count, unfinished = 0, [""]
    decoder = codecs.getincrementaldecoder(encoding or "ascii")()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    for block in blocks:
        if encoding is None and (not block.isascii() or b"\0" in block):
            encoding = _detect(block)
            decoder = codecs.getincrementaldecoder(encoding)()
            if encoding == "cp1252":
                warnings.warn(f"{name} is taken for Windows-1252. {_IF_WRONG}", stacklevel=1)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            good = error.object[: error.start].decode(encoding or "ascii", "ignore")
            number = count + line_ends.decode(good, final=True).count("\n") + 1
            raise UserError(
                f"{name}, line {number}: not {encoding} text. The file is in "
                f"another encoding, mixes two, or is cut off. {_ADVICE}"
            ) from None
        *lines, rest = line_ends.decode(text, final=not block).split("\n")
        if lines:
            lines[0], unfinished = "".join([*unfinished, lines[0]]), []
        unfinished.append(rest)
        count += len(lines)
        yield from lines
    if last := "".join(unfinished):
        yield last


def _detect(block: bytes) -> str:
    """The library's best reading of those that keep the line ends, and UTF-8 before the others.

    By its score alone, a short file such as "price\\n£5\\n£6\\n" is Chinese in UTF-16.
    """
    readings = from_bytes(block, cp_isolation=_ENCODINGS, threshold=math.inf)
    best = max(
        readings,
        key=lambda r: (r.bom, "\n" in str(r), "\0" not in str(r), r.encoding == "utf_8"),
        default=None,
    )
    return best.encoding if best else "utf_8"
