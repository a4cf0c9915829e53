"""Rows, the result file, and ratios between rows. Nothing here imports torch."""
