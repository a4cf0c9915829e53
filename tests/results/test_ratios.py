import numpy as np
import pytest

from narrowlab.results.ratios import geomean_speedup, speedup
from narrowlab.results.schema import Row
from results_support import CASES, MODE, synthetic


def timed(samples):
    return Row(case={}, contender="", mode={}, samples_us=list(samples))


def test_the_mean_over_shapes_is_geometric():
    ratio = geomean_speedup([(timed([8, 8]), timed([1, 1])), (timed([5]), timed([10]))])
    assert ratio == pytest.approx((2, 2, 2))


def test_the_interval_usually_holds_the_true_ratio():
    generator = np.random.default_rng(0)
    draws = [[timed(generator.normal(mean, 5, 30)) for mean in (150, 100)] for _ in range(100)]
    ratios = [geomean_speedup([pair]) for pair in draws]
    assert 88 <= sum(ratio.low <= 1.5 <= ratio.high for ratio in ratios) <= 100
    assert max(ratio.high - ratio.low for ratio in ratios) < 0.15


def test_a_contender_that_is_wrong_on_one_shape_gets_no_mean():
    result = synthetic()
    assert speedup(result, "fp8", MODE, CASES).value == pytest.approx(2, rel=0.01)
    result.select("fp8")[0].status = "wrong"
    assert speedup(result, "fp8", MODE, CASES) is None
