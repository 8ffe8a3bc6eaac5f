"""Saved models, and conversion from and to other libraries."""
