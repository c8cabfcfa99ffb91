"""The plain network from a saved description, without Lightning."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from scatterzoo.models.stn.extended import Config, ExtendedNetwork


def network(saved: Mapping[str, Any]) -> ExtendedNetwork:
    """The untrained network of a task's settings and its data's metadata."""
    config = Config(**{f.name: saved[f.name] for f in fields(Config) if f.name in saved})
    return ExtendedNetwork((saved["channels"], *saved["size"]), saved["classes"], config)
