"""The new process of test_pretrained.py. It prints how many models gave the expected bits."""

import sys
from pathlib import Path

import pytest
import torch
from diffusers import FluxPipeline
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).parents[1]))
from hub_support import MODELS, run

folder, classes = Path(sys.argv[1]), {kind: type(make()) for kind, make in MODELS.items()}
expected = load_file(folder / "expected.safetensors")


def load(name):
    if name.startswith("pipeline-"):
        absent = ("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")
        options = dict.fromkeys(absent) | {"dtype": torch.bfloat16}
        return FluxPipeline.from_pretrained(folder / name, **options).transformer
    return classes[name.split("-")[0]].from_pretrained(folder / name, dtype=torch.bfloat16)


for name in expected:
    with pytest.raises(ValueError, match="narrowlab"):
        load(name)
assert "narrowlab" not in sys.modules

import narrowlab  # noqa: E402, F401

different = [name for name in expected if not torch.equal(run(load(name)), expected[name])]
assert not different, different
print(len(expected))
