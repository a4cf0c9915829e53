"""The peer of calibration_quality.py: llm-compressor's GPTQ on the grid of `w4a16`.

It pins an older transformers, so it runs in an environment of its own, without narrowlab.
"""

import sys
import time

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM


def main(name: str, tokens: str, out: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batches = torch.load(tokens)
    rows = [{"input_ids": row} for batch in batches for row in batch]
    loader: DataLoader[object] = DataLoader(rows, batch_size=len(batches[0]))  # type: ignore[arg-type]
    recipe = GPTQModifier(targets="Linear", scheme="NVFP4A16", ignore=["lm_head"])
    start = time.process_time()
    oneshot(model=model, dataset=loader, recipe=recipe)
    seconds = time.process_time() - start
    weights = {key: one for key, one in model.state_dict().items() if key.endswith(".weight")}
    with torch.no_grad():  # by which the caller checks that `weights` are the whole result
        logits = model(batches[0][:1]).logits
    torch.save({"weights": weights, "logits": logits, "seconds": seconds}, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
