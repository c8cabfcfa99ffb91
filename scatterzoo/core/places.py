"""Where data, caches and shipped models are. Imports nothing heavy."""

import os
from pathlib import Path

import platformdirs

SHIPPED = Path(__file__).parents[1] / "weights"


def data_dir(chosen: str | os.PathLike[str] | None = None) -> Path:
    """``chosen``, else ``$SCATTERZOO_DATA``, else a folder in the user's cache."""
    return _place(chosen, "SCATTERZOO_DATA", "data")


def cache_dir(chosen: str | os.PathLike[str] | None = None) -> Path:
    """``chosen``, else ``$SCATTERZOO_CACHE``, else a folder in the user's cache."""
    return _place(chosen, "SCATTERZOO_CACHE", "cache")


def shipped_models() -> dict[str, Path]:
    """The weights that come with the package, by name. Each has a card beside it, ``NAME.md``."""
    return {path.stem: path for path in sorted(SHIPPED.glob("*.safetensors"))}


def _place(chosen: str | os.PathLike[str] | None, variable: str, name: str) -> Path:
    place = chosen or os.environ.get(variable) or platformdirs.user_cache_path("scatterzoo") / name
    return Path(place).expanduser().absolute()
