"""Frozen, hashable dataclasses that describe a run. Importing them does not load JAX."""
