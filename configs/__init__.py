"""Hydra configs, found as ``pkg://scatterzoo.configs``."""
