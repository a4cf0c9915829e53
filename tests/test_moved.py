"""What was written or pickled against release 165eb00 still works."""

from functools import cache
from importlib import import_module

import pytest
import torch

from narrowlab.moved import MOVED
from support import ROOT, error

CASES = (
    "convrot8 convrotint4 convrotint8 convrotbitnet convrot4 w8a8fp8 w4a16 w8a16 codebook3 "
    "codebook4a4 bf16 convrot8+backward=int8 ffn convolution fused activations packed "
    "table modulation"
)


@cache
def released():
    """Each case is a model or a function, its arguments, and its result. Never regenerate it."""
    return torch.load(ROOT / "tests" / "released_models.pt", weights_only=False)


@pytest.mark.parametrize("case", CASES.split())
def test_a_released_pickle_gives_its_old_result(case):
    model, arguments, expected = released()[case]
    with torch.no_grad():
        assert error(model(*arguments), expected) < 0.01  # another CPU may move a code


def test_an_old_name_is_the_new_module_itself():
    for old, new in MOVED.items():
        assert import_module(f"narrowlab.{old}") is import_module(f"narrowlab.{new}")
