"""A made-up result, for the tests of everything that reads one."""

import numpy as np

from narrowlab.results.schema import Result, Row

MODE = {"pass": "inference", "compiled": False, "cache": "cold", "clock": "device"}
CASES = [{"M": m, "K": 64, "N": 64} for m in (1, 2)]
CONTENDERS = {"bf16": (100, 0), "convrot8": (80, 0.012), "fp8": (50, 0.037), "control": (100, 0)}


def synthetic(contenders=CONTENDERS):
    """`contenders` gives each its time in µs and its error."""
    generator = np.random.default_rng(0)
    rows = [
        Row(
            case=case,
            contender=name,
            mode=MODE,
            metrics={"median_us": time * case["M"], "rel_error": error},
            samples_us=list(time * case["M"] * generator.normal(1, 0.002, 30)),
        )
        for case in CASES
        for name, (time, error) in contenders.items()
    ]
    return Result(study="micro", complete=True, parameters={}, environment={}, rows=rows)
