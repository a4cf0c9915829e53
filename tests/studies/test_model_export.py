"""With `export`, the model study writes only recipes that a server can take."""

import pytest

import narrowlab as nl
from hub_support import IDS, gpt2, llama
from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.runner import jobs
from narrowlab.convert.recipe import Recipe
from narrowlab.studies import model as study

QUICK = {"device": "cpu", "isolate": False, "iterations": 1, "warmup": 0, "cache": "warm"}


def parameters(model, **given):
    inputs = {"input_ids": IDS, "use_cache": False}
    return study.Parameters.resolve(model=model, inputs=inputs, export="yes", **QUICK, **given)


@pytest.mark.slow
def test_its_recipe_saves_as_compressed_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "measure_ceilings", lambda *_: {"copy_gb_s": 1e6, "tflops_16": 1e3})
    model = llama()
    given = {"formats": "int4g64 w8a16", "budget": 19, "exclude": "up_proj", "probes": 2}
    study.run(parameters(model, out=tmp_path / "run", **given))
    recipe = next(tmp_path.glob("run/recipe-*.json"))
    layers = {name.rpartition(".")[2]: one for name, one in Recipe.read(recipe).layers.items()}
    assert layers["q_proj"] == layers["k_proj"] == layers["v_proj"]
    assert not layers.keys() & {"gate_proj", "down_proj"}  # joined to a dense one; K = 104
    nl.save(nl.quantize(model, recipe), tmp_path / "served", layout="compressed-tensors")


def test_what_cannot_be_exported_is_refused_before_measuring():
    assert "int4g64" in parameters(llama()).contenders
    with pytest.raises(ParameterError, match=r"formats: .*convrot4; the nearest is w4a16"):
        parameters(llama(), formats="w8a16 convrot4")
    with pytest.raises(ParameterError, match=r"export: .*c_attn is a Conv1D"):
        study.run(parameters(gpt2()))
