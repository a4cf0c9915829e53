"""Whole layers on a CPU, beside the faster of fp32 and bf16; with `tokens`, SmolLM2's generation.

To hold both sides to AVX2, set ATEN_CPU_CAPABILITY=avx2, ONEDNN_MAX_CPU_ISA=AVX2 and
MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

import copy
import statistics
import sys
import time
from typing import Any

import torch

import narrowlab as nl
from narrowlab import bench
from narrowlab.bench import layers

OURS = ["convrot8", "convrotint4", "int4g128", "w8a16"]
MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64


@bench.study("What does a layer gain on a CPU?", baseline="bf16")
def layer(case: Any, contender: str, M: int, K: int, N: int) -> bench.Timed:
    weight, x = layers.gaussian_case(M, K, N, case.seed)
    dtype = torch.float32 if contender == "fp32" else torch.bfloat16
    module = layers.frozen_linear(weight.to(dtype))
    module = module if contender in ("fp32", "bf16") else nl.quantize(module, contender)
    return bench.Timed(module, x.to(dtype), expect=x @ weight.T, tolerance=0.12)


def time_layers() -> None:
    cases = [
        {"M": m, "K": k, "N": n} for k, n in [(3072, 3072), (4096, 11008)] for m in (1, 16, 512)
    ]
    report = layer.run(
        ["bf16", "fp32", *OURS, "int8", "qint8"], cases=cases, device="cpu", iterations=15
    )
    times = report.frame().pivot(index="contender", columns=["K", "M"], values="median_us") / 1e3
    best = times.loc[["bf16", "fp32"]].min()
    print("The faster float, ms:", best.round(2).tolist(), (best / times).round(2), sep="\n")


@torch.no_grad()
def time_tokens() -> None:
    """The contenders take turns. The head stays dense."""
    from transformers import AutoModelForCausalLM

    dense: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    models = {"fp32": dense, "bf16": copy.deepcopy(dense).bfloat16()}
    models |= {
        name: nl.quantize(copy.deepcopy(models["bf16"]), name, exclude="lm_head") for name in OURS
    }
    ids, rates = torch.arange(100, 132)[None], {name: list[float]() for name in models}
    for _ in range(4):
        for name, model in models.items():
            start = time.perf_counter()
            model.generate(
                ids, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False
            )
            rates[name].append(NEW_TOKENS / (time.perf_counter() - start))
    print({name: round(statistics.median(found[1:]), 1) for name, found in rates.items()})


if __name__ == "__main__":
    time_tokens() if sys.argv[1:] == ["tokens"] else time_layers()
