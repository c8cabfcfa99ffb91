"""The error for mistakes that a user can fix, and help with wording it."""

import difflib
from collections.abc import Iterable

__all__ = ["UserError"]


class UserError(ValueError):
    """Bad input or settings. The command prints the message alone, without a traceback."""


def nearest(name: object, choices: Iterable[object], prefix: str = "") -> str:
    """A sentence that offers the choices most like ``name``, or all of them if none is close."""
    names = [str(choice) for choice in choices]
    if close := difflib.get_close_matches(str(name), names, n=3):
        return f"Did you mean {' or '.join(prefix + choice for choice in close)}?"
    return f"Choose from: {', '.join(sorted(names))}." if names else "There are no choices here."
