"""For copies of the released explore.ipynb."""

from narrowlab.cells import execute

_names = execute("explore", "experiment", globals())
Parameters, measure = _names["Parameters"], _names["measure"]
