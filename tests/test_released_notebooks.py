"""tests/released holds the notebooks of release 165eb00, as users copied them. Never edit them."""

import nbformat
import pytest

from narrowlab.results import store
from support import ROOT, papermill

RELEASED, REFERENCE = ROOT / "tests" / "released", ROOT / "reports" / "reference"
GIVEN = {
    "micro": {"M": "1,2", "shapes": "256x64", "formats": "convrot8"},
    "ffn": {"shapes": "64x128x64", "bits": 8, "activations": "geglu"},
    "codebook": {"bits": 3, "rows": 2, "in_features": 256, "out_features": 64},
    "adaln": {"producers": "table_nvfp4, adaln_gemm", "rows": 4},
    "vram_drift": {"formats": "w8a16", "blocks": 2, "tokens": 4, "dim": 64},
    "explore": {"shapes": "4x256x64", "formats": "convrot4", "outliers": 10},
}


def execute(name, **given):
    """Every cell in this process, with `given` put where papermill would put it."""
    names = {"_ih": []}
    for cell in nbformat.read(RELEASED / f"{name}.ipynb", 4).cells:
        sources = [cell.source] * (cell.cell_type == "code")
        if "parameters" in cell.metadata.get("tags", ()):
            sources.append("# Parameters\n" + "".join(f"{k} = {v!r}\n" for k, v in given.items()))
        for source in sources:
            names["_ih"].append(source)
            exec(source, names)
    return store.read(
        names["parameters"].out if "parameters" in names else names["explorer"].parameters.out
    )


@pytest.mark.parametrize("name", GIVEN)
def test_it_measures_with_its_parameters(name, tmp_path):
    given = {"device": "cpu", "cache": "warm", "iterations": 1, "warmup": 0, "out": str(tmp_path)}
    given |= {} if name == "explore" else {"isolate": False}
    result = execute(name, **given, **GIVEN[name])
    assert result.complete and result.select()
    assert {row.status for row in result.rows} <= {"ok", "skipped"}
    numbers = {key: value for key, value in GIVEN[name].items() if isinstance(value, int)}
    assert all(result.parameters[key] in (value, [value]) for key, value in numbers.items())


@pytest.mark.parametrize("name", [*GIVEN, "images", "model"])
def test_it_replays_a_released_run(name, tmp_path):
    run = replaced if (replaced := RELEASED / "results" / name).exists() else REFERENCE / name
    assert not store.read(run).definitions  # which that release did not store
    assert execute(name, replay=str(run), out=str(tmp_path)).rows == store.read(run).rows


@pytest.mark.slow
@pytest.mark.parametrize("name", [*GIVEN, "images", "model"])
def test_it_runs_under_papermill(name, tmp_path):
    done = papermill(RELEASED / f"{name}.ipynb", tmp_path, "-p", "cache", "cold")
    assert done.returncode == 0, done.stderr
    assert {row.status for row in store.read(tmp_path / "run").rows} <= {"ok", "skipped"}
