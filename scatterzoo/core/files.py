"""Writing a file so that it is either whole or absent."""

import errno
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, with the same suffix, that replaces ``path`` if the block succeeds.

    An error, a full disk or a killed process leaves the earlier file whole.
    """
    path = Path(path)
    special = path.exists() and not path.is_file() and not path.is_dir()
    if special or path.parent.as_posix() in ("/dev", "/dev/fd"):
        yield path  # A pipe or a device such as /dev/stdout must be written, not replaced.
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    target = Path(os.path.realpath(path))  # A link stays a link.
    partial = target.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename == str(partial) or error.errno in (errno.ENOSPC, errno.EDQUOT):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    """Strict JSON: a number that is not finite becomes null."""
    strict = json.loads(json.dumps(values), parse_constant=lambda _: None)
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(strict, indent=1, ensure_ascii=False) + "\n", "utf-8")
