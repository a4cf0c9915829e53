"""What each of our formats pays in bits, and leaves in error, on one Gaussian weight."""

from narrowlab.bench import layers
from narrowlab.bench.error import relative_error
from narrowlab.bench.runner import Checked, Entry
from narrowlab.formats.registry import resolve
from narrowlab.nn.storage import resident_bytes
from narrowlab.ops.dispatch import trace
from narrowlab.studies.codebook.bench import gaussian
from narrowlab.studies.codebook.parameters import Parameters


class Rates:
    def __init__(self, parameters: Parameters) -> None:
        shape = parameters.out_features, parameters.in_features
        weight = 0.02 * gaussian(*shape, parameters.seed, parameters.torch_device)
        self.dense = layers.frozen_linear(parameters.place(weight))

    def check(self, entry: Entry) -> Checked:
        with trace(reference_only=True):  # nothing is timed, so no kernel is worth compiling
            layer = layers.converted(self.dense, resolve(entry.contender))
            error = relative_error(layers.decoded_weight(layer), self.dense.weight)
        bits = 8 * resident_bytes(layer) / self.dense.weight.numel()
        return Checked("reference", metrics={"weight_error": error, "bits_per_weight": bits})
