"""Attention. `step` serves one new token of each sequence, over a cache."""
