"""Pairs of texts for the copy model."""
