import json
import symtable
from importlib import import_module

import pytest
import torch

from narrowlab.bench.parameters import ParameterError
from narrowlab.studies import adaln, codebook, explore, ffn, micro, vram_drift
from narrowlab.views.report import STUDIES
from support import ROOT, RowInt8


def resolve(**given):
    return micro.Parameters.resolve(**({"device": "cpu"} | given))


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        *(
            ("M", typed, [1, 8, 512])
            for typed in ("1,8,512", "[1, 8, 512]", "1 8 512", (1, 8, 512))
        ),
        *(("M", typed, [4096]) for typed in (4096, "4k", "4K", 4096.0, "4_096", ["4k", 4096])),
        *(("compile", typed, False) for typed in ("false", "No", "OFF", 0, False)),
        ("compile", "Yes", True),
        ("formats", "CONVROT8", ["convrot8"]),
        ("formats", "['bf16', 'fp8', 'FP8']", ["fp8"]),
        ("formats", [RowInt8(), "int8"], ["mine", "int8"]),
        *(
            ("shapes", typed, [[3072, 12288]])
            for typed in ("3072x12288", "3072×12288", "3k X 12k", "3072 → 12288", [[3072, 12288]])
        ),
        ("shapes", "Smoke, 1×64→32, (16, 16)", ["smoke", [1, 64, 32], [16, 16]]),
        ("dtype", "FP16", "float16"),
        ("dtype", torch.float32, "float32"),
        ("timeout", "1.5m", 90),
    ],
)
def test_what_was_typed_is_read_as_it_was_meant(name, typed, meant):
    assert resolve(**{name: typed}).stored()[name] == meant


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"m": 4096}, "no parameter 'm'; did you mean 'M'"),
        ({"M": 0}, "M: 0 is too small; the nearest valid value is 1"),
        ({"M": "4,096"}, "M: commas separate values"),
        ({"M": 1.5}, "M: 1.5 is not a whole number"),
        ({"M": True}, "M: True is not a whole number"),
        ({"M": 10**10}, r"M: .* needs about .* GB .* try M=\d+"),
        ({"shapes": "1000000x1000000"}, "shapes: .* needs about"),
        ({"shapes": "ditt"}, "shapes: .*did you mean 'dit'"),
        ({"shapes": 3072}, "shapes: '3072' is not K×N"),
        ({"formats": "convrot9"}, "formats: .*did you mean 'convrot8'"),
        ({"formats": [RowInt8(), RowInt8()]}, "formats: the name 'mine' is taken"),
        ({"compile": "flase"}, "compile: .*did you mean 'false'"),
        ({"device": "cuda:9"}, "device: there is no device 'cuda:9'"),
        ({"preset": "ful"}, "preset: .*did you mean 'full'"),
        ({"cluster": "locl"}, "cluster: .locl. is neither .local. nor an address"),
        ({"cluster": "local", "isolate": "no"}, "isolate: a cluster measures"),
        ({"timeout": -1}, "timeout: "),
    ],
)
def test_a_bad_parameter_is_named_with_the_nearest_valid_one(given, message):
    with pytest.raises(ParameterError, match=message):
        resolve(**given)


def test_a_given_m_applies_to_the_distinct_pairs_of_a_set():
    assert len(resolve(preset="full").problems) == 4
    assert resolve(preset="full", M=8).problems == [
        (8, 3072, 3072),
        (8, 3072, 12288),
        (8, 12288, 3072),
    ]


def test_a_stack_that_cannot_fit_says_what_would():
    with pytest.raises(ParameterError, match=r"blocks: .* try blocks=\d+"):
        vram_drift.Parameters.resolve(device="cpu", blocks=10**6)


def test_only_names_that_papermill_alone_defined_are_refused():
    history = ["M = None\nmine = 1", "# Parameters\nM = 8\nmine = 2\n"]
    assert micro.Parameters.from_notebook({"_ih": history, "M": 8, "mine": 2}).M == [8]
    with pytest.raises(ParameterError, match="'sead'; did you mean 'seed'"):
        micro.Parameters.from_notebook({"_ih": [*history, "# Parameters\nsead = 1"], "sead": 1})


UNLISTED = {"explore": {*explore.Parameters.UNUSED, "timeout"}}


@pytest.mark.parametrize("name", STUDIES)
def test_the_notebook_lists_every_parameter_at_its_default_and_has_no_outputs(name):
    study, path = import_module(f"narrowlab.studies.{name}"), ROOT / "notebooks" / f"{name}.ipynb"
    cells = json.loads(path.read_text())["cells"]
    (source,) = [cell["source"] for cell in cells if cell["metadata"].get("tags") == ["parameters"]]
    exec("".join(source), {}, defaults := {})
    assert defaults.keys() == study.Parameters.model_fields.keys() - UNLISTED.get(name, set())
    assert study.Parameters.resolve(**defaults) == study.Parameters.resolve()
    assert all(line.count("=") == 1 for line in source)  # a second hides it from papermill
    assert not any(cell.get("outputs") for cell in cells)
    others = [
        cell["source"] for cell in cells if cell["cell_type"] == "code" and cell["source"] != source
    ]
    table = symtable.symtable("\n".join(map("".join, others)), name, "exec")
    bound = {
        one.get_name() for one in table.get_symbols() if one.is_assigned() or one.is_imported()
    }
    assert not bound & defaults.keys()  # or running a cell would change a parameter


@pytest.mark.parametrize("name", STUDIES)
def test_drawing_the_report_leaves_the_experiment_as_it_was(name):
    def bound(has_tag):
        cells = json.loads((ROOT / "notebooks" / f"{name}.ipynb").read_text())["cells"]
        tagged = (cell for cell in cells if has_tag(cell["metadata"].get("tags", [])))
        table = symtable.symtable("\n".join("".join(one["source"]) for one in tagged), name, "exec")
        return {one.get_name() for one in table.get_symbols() if one.is_assigned()}

    experiment = bound(lambda tags: "experiment" in tags)
    assert not experiment & bound(lambda tags: tags in (["report"], ["afterwards"]))


def test_a_named_set_works_in_every_study_of_shapes():
    def resolve(study, shapes):
        return study.Parameters.resolve(device="cpu", shapes=shapes)

    assert resolve(micro, "vla").problems[:4] == [
        (1, 1024, 4096),
        (2, 1024, 4096),
        (4, 1024, 4096),
        (1, 4096, 1024),
    ]
    assert resolve(explore, "zimage").problems[0] == (4128, 3840, 3840)
    assert {(one["M"], one["N"]) for one in ffn.cases_of(resolve(ffn, "zimage"))} == {
        (m, n) for m in (1, 4) for n in (3840, 10240)
    }
    assert codebook.sizes_of(resolve(codebook, "llm")) == [(4096, 11008), (11008, 4096)]
    assert {(one["rows"], one["dim"]) for one in adaln.cases_of(resolve(adaln, "zimage"))} == {
        (4128, 3840),
        (4128, 10240),
    }
    assert resolve(vram_drift, "dit").shapes == ["dit"]


def test_a_models_shapes_come_from_its_configuration_alone(tmp_path):
    import diffusers
    import transformers

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=64, tie_word_embeddings=True)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(tmp_path / "llama")
    found = resolve(model=tmp_path / "llama", M=1)
    assert found.shapes == [(8192, 8192), (8192, 1024), (8192, 28672), (28672, 8192)]
    assert found.stored()["model"] == "llama" and len(found.problems) == 4

    index = {
        "_class_name": "ZImagePipeline",
        "transformer": ["diffusers", "ZImageTransformer2DModel"],
    }
    with torch.device("meta"):
        diffusers.ZImageTransformer2DModel().save_config(tmp_path / "transformer")
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    assert {(3840, 10240), (256, 15360)} < set(resolve(model=tmp_path).shapes)
    with pytest.raises(ParameterError, match=r"model: .* neither a folder nor a model"):
        resolve(model="./no such folder")
