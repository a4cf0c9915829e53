"""For copies of the released adaln.ipynb."""

from narrowlab.studies import load

Parameters, run = load("adaln", globals())
