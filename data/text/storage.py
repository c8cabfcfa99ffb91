"""A corpus on disk, read through a memory map."""

from __future__ import annotations

import mmap
import os
import sys
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from itertools import islice
from multiprocessing import context, reduction
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset


class WorkingCopy:
    """Rows in a nameless Arrow file, which goes when the last process that maps it does.

    A spawned process maps the same file, except on Windows. Any other pickle holds the rows.
    """

    def __init__(self, source: int | bytes) -> None:
        """Take over an open file's descriptor, or its contents."""
        self._source = source
        if isinstance(source, int):
            weakref.finalize(self, os.close, source)

    @classmethod
    def write(cls, rows: Iterator[dict[str, Any]], schema: pa.Schema, folder: Path) -> WorkingCopy:
        import pyarrow as pa

        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            with pa.ipc.new_stream(file, schema) as writer:
                while chunk := list(islice(rows, 1000)):
                    writer.write_table(pa.Table.from_pylist(chunk, schema))
            file.flush()
            return cls(os.dup(file.fileno()))

    def open(self) -> Dataset:
        import pyarrow as pa
        from datasets import Dataset

        table = pa.ipc.open_stream(pa.py_buffer(self._contents())).read_all()  # a view of the file
        return Dataset(table, fingerprint=uuid.uuid4().hex)  # or it would hash every row

    def _contents(self) -> mmap.mmap | bytes:
        if isinstance(self._source, bytes):
            return self._source
        return mmap.mmap(self._source, 0, access=mmap.ACCESS_READ)

    def __reduce__(self) -> tuple[Any, ...]:
        spawning = context.get_spawning_popen() is not None
        if sys.platform != "win32" and spawning and isinstance(self._source, int):
            return _inherited, (reduction.DupFd(self._source),)
        return WorkingCopy, (bytes(self._contents()),)


def _inherited(descriptor: Any) -> WorkingCopy:
    return WorkingCopy(descriptor.detach())
