"""One layer in each format: its errors, its size, and the cost of quantizing it."""

import statistics
import time
from copy import deepcopy

from narrowlab.bench import layers
from narrowlab.bench.runner import Checked, Entry
from narrowlab.formats.registry import AnyFormat
from narrowlab.runtime.device import synchronize
from narrowlab.studies.vram_drift.parameters import Parameters

QUANTIZE_REPEATS = 3


class OneLayer:
    def __init__(self, parameters: Parameters, m: int, k: int, n: int, outliers: int) -> None:
        self.formats, self.outliers = parameters.contenders, outliers
        weight, x = layers.gaussian_case(m, k, n, parameters.seed, outliers)
        self.dense, self.x = layers.frozen_linear(parameters.place(weight)), parameters.place(x)

    def check(self, entry: Entry) -> Checked:
        format = self.formats[entry.contender]
        layer = layers.converted(self.dense, format)  # which also warms up the quantizer
        checked = layers.LayerCheck(self.dense, layer, format).inference(self.x)
        if format and not self.outliers:
            times = [self._quantize_ms(format) for _ in range(QUANTIZE_REPEATS)]
            checked.metrics["quantize_ms"] = round(statistics.median(times), 3)
        return checked

    def _quantize_ms(self, format: AnyFormat) -> float:
        layer = deepcopy(self.dense)
        synchronize(self.x.device)
        start = time.perf_counter()
        layers.convert_all(layer, format)
        synchronize(self.x.device)
        return (time.perf_counter() - start) * 1e3
