"""For copies of the released ffn.ipynb."""

from narrowlab.studies import load

Parameters, run = load("ffn", globals())
