"""For copies of the released codebook.ipynb."""

from narrowlab.studies import load

Parameters, run = load("codebook", globals())
