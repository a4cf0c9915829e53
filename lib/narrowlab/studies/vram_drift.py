"""For copies of the released vram_drift.ipynb."""

from narrowlab.studies import load

Parameters, run = load("vram_drift", globals())
