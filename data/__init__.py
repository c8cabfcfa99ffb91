"""Readers and generators that feed the reference models."""
