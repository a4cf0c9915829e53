"""How fast this device can move bytes and multiply, measured, and the floor that follows."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from narrowlab.bench.timing import Call, Clocks
from narrowlab.numerics import nvfp4
from narrowlab.numerics.minifloat import encode_e4m3
from narrowlab.numerics.swizzle import swizzle
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.scaled_gemm import scaled_gemm
from narrowlab.runtime.device import ADA, AMPERE, BLACKWELL, cache_bytes, capability

Ceilings = dict[str, float]  # copy_gb_s, and tflops_16, _8 and _4 by operand width where it exists
ENOUGH_US = 100_000  # a CPU that lacks a type takes longer than this over one product


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    generator = torch.Generator(device).manual_seed(0)
    source = torch.rand(2 * cache_bytes(device), device=device, generator=generator)
    copy_us = _best_us(partial(torch.empty_like(source).copy_, source), device)
    ceilings = {"copy_gb_s": 2 * source.nbytes / copy_us / 1e3}
    # Random values, since zeros draw less power and run faster. 4224 rows make whole waves of
    # tiles on 132 multiprocessors.
    m, n, k = (4224, 4096, 8192) if device.type == "cuda" else (256, 1024, 1024)
    a, b = (torch.randn(rows, k, device=device, generator=generator) for rows in (m, n))
    for bits, make in _products(device, dtype):
        tflops = 2 * m * n * k / _best_us(make(a, b), device) / 1e6
        ceilings[f"tflops_{bits}"] = max(tflops, ceilings.get(f"tflops_{bits}", 0))
    return {name: float(f"{value:.4g}") for name, value in ceilings.items()}


def floor_us(ceilings: Ceilings, flops: dict[int, float], moved_bytes: float) -> float:
    """The larger of the times for the arithmetic, given by operand width, and for the bytes."""
    compute_us = sum(
        amount / max(ceilings.get(f"tflops_{wide}", 0) for wide in (4, 8, 16) if wide >= bits) / 1e6
        for bits, amount in flops.items()
    )
    return max(compute_us, moved_bytes / ceilings["copy_gb_s"] / 1e3)


def _best_us(call: Call, device: torch.device) -> float:
    """The best of several bursts, with pauses that let a power-limited GPU recover its clock."""
    clock = Clocks(device).make(Clocks.kinds(device)[0], [call])
    samples = []
    for _ in range(8):
        time.sleep(0.02)
        samples.append(clock.sample_us())
        if sum(samples) > ENOUGH_US:
            break
    return min(samples)


def _products(
    device: torch.device, dtype: torch.dtype
) -> list[tuple[int, Callable[[Tensor, Tensor], Call]]]:
    def dense(kind: torch.dtype) -> Callable[[Tensor, Tensor], Call]:
        return lambda a, b: partial(torch.mm, a.to(kind), b.to(kind).T)

    products = [(16, dense(dtype))]
    if device.type != "cuda":  # emulation computes in fp32, which may be the faster type here
        products.append((16, dense(torch.float32)))
    if device.type == "cpu" or capability(device) >= AMPERE:
        products.append((8, lambda a, b: partial(torch._int_mm, _int8(a), _int8(b).T)))
        products.append((8, lambda a, b: _ours(_int8(a), _int8(b))))
    if capability(device) >= ADA:
        products.append((8, lambda a, b: _ours(encode_e4m3(a * 100), encode_e4m3(b * 100))))
    if capability(device) >= BLACKWELL:
        products.append((4, fp4_product))
    return products


def _int8(x: Tensor) -> Tensor:
    return (x * 32).clamp(-127, 127).to(torch.int8)


def _ours(a: Tensor, b: Tensor) -> Call:
    ones = torch.ones(len(a) + len(b), device=a.device).split([len(a), len(b)])
    kind = Matrix("int8" if a.dtype == torch.int8 else "e4m3", a.shape[1], a, ones[0])
    return partial(scaled_gemm, kind, kind._replace(codes=b, scales=ones[1]), None, torch.bfloat16)


def fp4_product(a: Tensor, b: Tensor) -> Callable[[], Tensor]:
    (a, a_scales), (b, b_scales) = nvfp4.encode(a), nvfp4.encode(b)
    codes = a.view(torch.float4_e2m1fn_x2), b.view(torch.float4_e2m1fn_x2).T
    scales = [swizzle(part).flatten().view(torch.float8_e4m3fn) for part in (a_scales, b_scales)]
    return partial(torch._scaled_mm, *codes, scales[0], scales[1], out_dtype=torch.bfloat16)
