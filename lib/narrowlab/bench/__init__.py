"""Timing, memory, error, and the ceilings of the hardware."""
