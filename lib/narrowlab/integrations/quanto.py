"""optimum-quanto's formats. It is imported at first use, since that takes seconds."""

import os
import shutil
import sys
from pathlib import Path

from torch import nn

from narrowlab.formats.libraries import Library


class Quanto(Library):
    library = "optimum-quanto"
    layer_class = "narrowlab.integrations.quanto_layer:QLinear"

    def apply(self, layer: nn.Linear) -> None:
        # quanto builds extensions with ninja, which is off the PATH unless the venv is activated.
        if not shutil.which("ninja"):
            os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
        from optimum import quanto

        converted = quanto.QLinear.from_module(layer, weights=quanto.qtypes[self.name])
        converted.freeze()
        layer.weight = converted.weight


FORMATS = (
    Quanto("qfloat8", compiles_for=("cuda",)),
    Quanto("qint8"),
    Quanto("qint4", compiles_for=("cpu", "cuda", "mps")),
)
