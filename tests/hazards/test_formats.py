"""Each of our formats passes each check of `nl.check_format`, on the CPU and on the GPU."""

from functools import cache

import pytest
import torch

from narrowlab import hazards
from narrowlab.bench.runner import Skipped
from narrowlab.formats.registry import resolve
from narrowlab.hazards import order, usage
from narrowlab.hazards.subject import Subject
from support import NAMES, OTHER_WIDTHS, with_slow

pytestmark = pytest.mark.filterwarnings("error::narrowlab.ops.dispatch.FallbackWarning")

FAMILIES = ["convrot8", "convrotint4", "convrot4", "w8a8fp8", "w4a16", "codebook4a4"]
MARKS = {
    "Launch": [pytest.mark.gpu],
    "Size": [pytest.mark.gpu, pytest.mark.xdist_group("tens of gigabytes")],
}
APART = ("Compile", "Order")  # each has a longer test below


def cases():
    for name in NAMES:
        for hazard in hazards.CHECKS:
            marks = MARKS.get(hazard, [])
            if OTHER_WIDTHS.fullmatch(name) or hazard in APART:
                marks = [*marks, pytest.mark.slow]
            if hazard not in MARKS:
                yield pytest.param(name, hazard, "cpu", marks=marks)
            yield pytest.param(name, hazard, "cuda", marks=[*marks, pytest.mark.gpu])


@cache
def subject_for(name, device, backend="aot_eager"):
    return Subject(resolve(name), torch.device(device), backend)


def run(check, subject):
    try:
        return hazards.run(check, subject)
    except Skipped as reason:
        pytest.skip(str(reason))
    except Exception as error:
        error.add_note(f"while trying {subject.trying}")
        raise


@pytest.mark.parametrize(("name", "hazard", "where"), list(cases()))
def test_a_format_passes(name, hazard, where):
    assert run(hazards.CHECKS[hazard], subject_for(name, where))


@pytest.mark.parametrize("name", ["qint8", "qint4"])
def test_quantos_cpu_kernels_are_given_any_layout(name):
    assert run(hazards.CHECKS["Layout"], subject_for(name, "cpu"))


@pytest.mark.parametrize("name", with_slow(FAMILIES, lambda one: one not in ("convrot8", "w4a16")))
def test_inductor_compiles_one_graph_for_ten_batch_sizes(name, device):
    assert run(usage.compiles, subject_for(name, device, "inductor"))


@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        ("convrot8", range(30)),
        ("w4a16", range(30, 38)),
        ("codebook4", range(38, 46)),
        ("int8", range(14)),
        ("float8", range(14, 20)),
        ("qint8", range(14)),
        *(
            pytest.param(name, range(100, 400), marks=pytest.mark.slow)
            for name in ("convrot8", "int8", "qint8")
        ),
    ],
)
def test_any_order_is_right_or_refused(name, seeds, device):
    outcomes = run(lambda subject: order.tally(subject, seeds), subject_for(name, device))
    done = {step for step, is_done in outcomes if is_done}
    assert done >= {"adapter", "quantize", "offload", "fuse", "merge"}
    if len(seeds) >= 30 and name == "convrot8":  # so that refusing everything would not pass
        assert done == set(order.STEPS)
        assert {step for step, is_done in outcomes if not is_done} == done - {"adapter", "offload"}
