"""For copies of the released images.ipynb."""

from narrowlab.studies import load

Parameters, run = load("images", globals())
