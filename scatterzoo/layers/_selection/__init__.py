"""Choosing ``k`` of ``n`` by score, with a gradient for the scores."""
