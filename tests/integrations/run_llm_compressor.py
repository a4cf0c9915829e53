"""For test_compressed.py: a folder for each scheme, as llm-compressor writes it."""

import sys
from pathlib import Path

from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM

name, folder = sys.argv[1:]
# Its presets W4A16 and W8A16 have groups of 128, which does not divide SmolLM2's width.
WEIGHTS = {"int4": {"num_bits": 4, "group_size": 64}, "int8": {"strategy": "channel"}}
for scheme in ("NVFP4A16", "W8A8", "FP8_DYNAMIC", *WEIGHTS):
    asked = {"scheme": scheme}
    if scheme in WEIGHTS:
        asked = {"config_groups": {scheme: {"targets": ["Linear"], "weights": WEIGHTS[scheme]}}}
    model = AutoModelForCausalLM.from_pretrained(name)
    oneshot(model=model, recipe=QuantizationModifier(**asked, ignore=["lm_head"]))
    model.save_pretrained(Path(folder, scheme), save_compressed=True)
