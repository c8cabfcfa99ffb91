"""Importing libraries that an install may lack: the extra ``pretrained``, or all but torch."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from scatterzoo.core.errors import UserError


@contextmanager
def full_install() -> Iterator[None]:
    """Around imports of this package's modules that need more than torch."""
    try:
        yield
    except ModuleNotFoundError as error:
        error.add_note(
            "Only the layers and gradient tools work with torch alone. "
            "In scatterzoo's folder, run: pip install ."
        )
        raise


def require(module: str, purpose: str) -> Any:
    """Import ``transformers`` or ``timm``, or say how to install it for ``purpose``."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise UserError(
            f"{purpose} needs {module}. In scatterzoo's folder, run: pip install '.[pretrained]'"
        ) from None
