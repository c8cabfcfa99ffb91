"""The ``scatterzoo`` command. Only ``main`` is public."""

from scatterzoo.app.cli import main

__all__ = ["main"]
