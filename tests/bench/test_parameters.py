import json
from importlib import import_module

import pytest
import torch

from narrowlab.bench.parameters import ParameterError
from narrowlab.studies import explore, micro, vram_drift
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


UNLISTED = {"explore": {*explore.FOR_SWEEPS, "timeout"}}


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
