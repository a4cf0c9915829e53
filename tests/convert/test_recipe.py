import json

import pytest
from torch import nn

import narrowlab as nl
from support import RowInt8, dense

LAYERS = {"0": "codebook4", "1.entrée": "convrot8", "2": "w8a16"}


@pytest.fixture
def model():
    block = nn.ModuleDict({"entrée": dense(), "0": dense(), "conv": nn.Conv2d(16, 16, 3)})
    return nn.Sequential(dense(), block, nn.Conv2d(16, 16, 3))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "recipe.json"


def text(layers=LAYERS, version=1):
    return json.dumps({"version": version, "layers": layers}, indent=2, ensure_ascii=False)


def formats_in(model):
    found = {name: getattr(layer, "format", None) for name, layer in model.named_modules()}
    return {name.removesuffix(".matrix"): one.name for name, one in found.items() if one}


@pytest.mark.parametrize(
    "content",
    [
        text().encode(),
        text().encode("utf-8-sig"),
        text().encode("utf-16"),
        text().replace("\n", "\r\n\r\n").encode(),
        json.dumps(json.loads(text(version=1.0))).encode(),
    ],
    ids=["plain", "BOM", "UTF-16", "CRLF and blank lines", "escaped"],
)
def test_a_recipe_converts_exactly_the_layers_that_it_names(model, path, content):
    path.write_bytes(content)
    table = nl.plan(model, path).set_index("layer")
    assert table.format[table.status == "converted"].to_dict() == LAYERS
    assert table.reason["1.0"] == "not in the recipe"  # which the pattern "0" would match
    assert formats_in(nl.quantize(model, str(path))) == LAYERS


def test_a_format_of_your_own_is_passed_beside_the_recipe(model, path):
    path.write_text(text({"0": "mine"}))
    with pytest.raises(ValueError, match=r"uses the format 'mine'.*formats=\[my_format\]"):
        nl.quantize(model, path)
    assert formats_in(nl.quantize(model, path, formats=[RowInt8()])) == {"0": "mine"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (text()[:-9], "truncated"),
        (text(version=2), "version 2.*upgrade"),
        ('{"schema": 1}', "not a recipe"),
        (text({"0": 4}), r"damaged \(layers\.0"),
        (text({"0": "convrot8", "7": "convrot8"}), "another model: this one has no layer '7'"),
        (text({"0": "convrot9"}), "did you mean 'convrot"),
        (None, "no such file"),
    ],
)
def test_a_bad_recipe_is_named_and_changes_nothing(model, path, content, cause):
    if content:
        path.write_text(content, encoding="utf-8")
    with pytest.raises((ValueError, FileNotFoundError), match=rf"recipe\.json.*{cause}"):
        nl.quantize(model, path)
    assert formats_in(model) == {}
