"""For copies of the released model.ipynb."""

from narrowlab.studies import load

Parameters, run = load("model", globals())
