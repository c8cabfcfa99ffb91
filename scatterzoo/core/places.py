"""Where data, caches and shipped models are. Imports nothing heavy."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import platformdirs

SHIPPED = Path(__file__).parents[1] / "weights"
FOLDERS = ("data_dir", "cache_dir")
"""Settings that belong to the machine, and are not saved with a model."""
_chosen: ContextVar[dict[str, str | None]] = ContextVar("chosen")


def data_dir(chosen: str | os.PathLike[str] | None = None) -> Path:
    """``chosen``, else ``$SCATTERZOO_DATA``, else a folder in the user's cache."""
    return _place(chosen, "SCATTERZOO_DATA", "data")


def cache_dir(chosen: str | os.PathLike[str] | None = None) -> Path:
    """``chosen``, else ``$SCATTERZOO_CACHE``, else a folder in the user's cache."""
    return _place(chosen, "SCATTERZOO_CACHE", "cache")


@contextmanager
def using(data: str | None, cache: str | None) -> Iterator[None]:
    """Make these the default folders inside a block."""
    token = _chosen.set({"data": data, "cache": cache})
    try:
        yield
    finally:
        _chosen.reset(token)


def shipped_models() -> dict[str, Path]:
    """The weights that come with the package, by name. Each has a card beside it, ``NAME.md``."""
    return {path.stem: path for path in sorted(SHIPPED.glob("*.safetensors"))}


def _place(chosen: str | os.PathLike[str] | None, variable: str, name: str) -> Path:
    chosen = chosen or _chosen.get({}).get(name)
    place = chosen or os.environ.get(variable) or platformdirs.user_cache_path("scatterzoo") / name
    return Path(place).expanduser().absolute()
