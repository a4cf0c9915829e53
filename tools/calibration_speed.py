"""Seconds and peak memory to calibrate one block of Llama-8B's width. Needs a CUDA device."""

import copy
import time

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaModel

import narrowlab as nl

WIDTHS = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
BATCHES, LENGTH = 4, 2048
# Each format with the model's home. The first also pays for what is loaded or compiled only once.
CASES = (("w4a16", "cuda"), ("w4a16", "cpu"), ("int4g64", "cuda"), ("codebook4", "cuda"))
LAST_START_S = 35


def output_error(model: nn.Module, dense: nn.Module, ids: Tensor) -> float:
    decoded = nl.dequantize(model.to("cuda"))
    ours, theirs = (one(ids).last_hidden_state.float() for one in (decoded, dense))
    return float((ours - theirs).norm() / theirs.norm())


def measure(dense: nn.Module, format: str, home: str, batches: list[Tensor], ids: Tensor) -> None:
    model = copy.deepcopy(dense).to(home)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    nl.quantize(model, format, calibration=batches, calibration_device="cuda")
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    used, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    peak = f"peak {used / 1e9:.1f} GB ({reserved / 1e9:.1f} reserved)"
    print(f"{format}, model on {home}: {seconds:.1f} s, {peak}", flush=True)
    nearest = nl.quantize(copy.deepcopy(dense), format)
    errors = [output_error(one, dense, ids) for one in (model, nearest)]
    print(f"  held-out error {errors[0]:.1%}, against {errors[1]:.1%} for nearest", flush=True)


@torch.no_grad()
def main() -> None:
    began = time.perf_counter()
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = LlamaConfig(**WIDTHS, num_hidden_layers=1, vocab_size=8192)
        dense = LlamaModel(config).bfloat16().eval()
        held_out, *batches = torch.randint(config.vocab_size, (BATCHES + 1, 1, LENGTH))
    print(f"{torch.cuda.get_device_name()}, {BATCHES * LENGTH} tokens, random weights")
    for format, home in CASES:
        if time.perf_counter() - began > LAST_START_S:
            print(f"{format}, model on {home}: left out, for lack of time")
        else:
            measure(dense, format, home, batches, held_out)


if __name__ == "__main__":
    main()
