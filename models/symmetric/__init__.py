"""Symmetric matrices from one shared pair network, trained through their quadratic forms."""
