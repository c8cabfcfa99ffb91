"""Finding the class behind a ``kind``, the stable name that configs and saved files use.

A file can only choose among the classes that the program has defined or that an installed package
offers as entry points. It never names a module.
"""

import sys
import tomllib
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, ClassVar

from scatterzoo.core.errors import UserError, nearest
from scatterzoo.core.settings import Configurable

_defined: dict[tuple[str, str], type] = {}


class Named(Configurable):
    """A class that becomes known by its ``kind`` as soon as it is defined.

    A class that declares none is known by its full name.
    """

    kind: ClassVar[str]
    _group: ClassVar[str]
    _aliases: ClassVar[dict[str, str]] = {}
    """Methods that have two names. A subclass may define either, and a caller may use either."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for pair in cls._aliases.items():
            method = next(vars(c)[name] for c in cls.__mro__ for name in pair if name in vars(c))
            for name in set(pair) - set(vars(cls)):
                setattr(cls, name, method)
        if "kind" not in vars(cls):  # Or its files would open as its parent's.
            cls.kind = f"{cls.__module__}.{cls.__qualname__}"
        _defined[cls._group, cls.kind] = cls


def modules() -> list[str]:
    """The modules that have defined a kind so far, for another process of this program."""
    return sorted({cls.__module__ for cls in _defined.values()} & set(sys.modules) - {"__main__"})


def installed(group: str) -> dict[str, EntryPoint]:
    """The entry points of ``group``. A checkout's own count even if it was never installed."""
    points = {point.name: point for point in entry_points(group=group)}
    project_file = Path(__file__).parents[2] / "pyproject.toml"
    if project_file.is_file():
        project = tomllib.loads(project_file.read_text("utf-8")).get("project", {})
        for name, value in project.get("entry-points", {}).get(group, {}).items():
            points[name] = EntryPoint(name, value, group)
    return points


def resolve(base: type[Named], kind: str) -> Any:
    """The subclass of ``base`` that is called ``kind``."""
    if (base._group, kind) in _defined:
        return _defined[base._group, kind]
    points = installed(base._group)
    if kind in points:
        return points[kind].load()
    known = {
        *points,
        *(name for group, name in _defined if group == base._group and "." not in name),
    }
    raise UserError(
        f"No {base.section} of kind {kind!r} is known. {nearest(kind, known)} For one of your own, "
        f"install the package that has it as a {base._group} entry point, or import its class."
    )


def targets(config: Any, prefix: str = "") -> list[tuple[str, str]]:
    """The key and name of each ``_target_`` in a config, so that a saved one can be refused."""
    if not isinstance(config, dict | list):
        return []
    found = []
    for key, value in config.items() if isinstance(config, dict) else enumerate(config):
        if key == "_target_":
            found.append((f"{prefix}{key}", str(value)))
        found += targets(value, f"{prefix}{key}.")
    return found
