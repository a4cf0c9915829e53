"""For copies of the released micro.ipynb."""

from narrowlab.studies import load

Parameters, run = load("micro", globals())
