"""A recipe for SmolLM2, which is downloaded from Hugging Face, on the CPU."""

import time

import pytest
import torch

import narrowlab as nl
from narrowlab.bench.pipelines.variants import twin
from narrowlab.formats.registry import BY_NAME
from narrowlab.results import store
from narrowlab.results.layerwise import CALIBRATED, QUALITY
from narrowlab.studies import model as study
from support import papermill

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:left unquantized")]

BUDGETS = (4.5, 6)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, start = tmp_path_factory.mktemp("smollm"), time.monotonic()
    given = "-p", "preset", "full", "-p", "device", "cpu", "-p", "calibration_tokens", "2048"
    done = papermill("model.ipynb", folder, *given)
    assert done.returncode == 0, done.stderr
    print(
        f"the notebook took {time.monotonic() - start:.0f} s on {torch.get_num_threads()} threads"
    )
    return folder / "run"


@pytest.fixture(scope="module")
def setup():
    return study.prepare(study.Parameters.resolve(preset="full", device="cpu"))


@pytest.fixture(scope="module")
def task(setup):
    return setup.load()


def bits(task, setup, format):
    table = nl.plan(task.dense, format).set_index("layer").loc[list(setup.layers)]
    return 8 * table.bytes_after.sum() / sum(n * k for n, k in setup.layers.values())


def held_out_kl(task, format):
    return task.judge(nl.quantize(twin(task.dense), format)).metrics["kl_nats"]


@pytest.mark.parametrize("budget", BUDGETS)
def test_the_file_gives_what_the_report_says(run, setup, task, budget):
    path = run / f"recipe-{budget}-bits.json"
    reported = store.read(run).metric("kl_nats", f"recipe {budget} bits", mode=QUALITY)
    assert budget - 0.01 < bits(task, setup, path) <= budget
    assert held_out_kl(task, path) == pytest.approx(reported, rel=0.01)


def test_calibration_lowers_the_kl_below_six_bits(run):
    result = store.read(run)
    rows = result.select(mode=CALIBRATED)
    assert len(rows) == 10
    for row in rows:
        kl, nearest = row.metrics["kl_nats"], result.metric("kl_nats", row.contender, mode=QUALITY)
        print(f"{row.contender}: KL {nearest:.4g}, calibrated {kl:.4g}")
        assert kl < nearest or row.metrics["bits_per_weight"] > 5.9


def test_each_recipe_beats_every_uniform_format_that_fits(run, setup, task):
    """Also those that it could not choose from. qint4 would first build an extension."""
    result = store.read(run)
    assert result.complete and all(row.status == "ok" for row in result.rows)
    recipes = {size: result.metric("kl_nats", f"recipe {size} bits") for size in BUDGETS}
    print(f"recipes: {recipes}")
    compared = []
    for name in sorted(BY_NAME.keys() - {"qint4"}):
        if (size := bits(task, setup, name)) <= max(BUDGETS):
            kl = result.metric("kl_nats", name) or held_out_kl(task, name)
            print(f"{name}: {size:.2f} bits, KL {kl:.4g}", flush=True)
            assert all(recipes[budget] < kl for budget in BUDGETS if size <= budget), name
            compared.append(name)
    assert {"convrot4", "convrotint4", "w4a4", "codebook5", "convrotint5"} <= set(compared)
