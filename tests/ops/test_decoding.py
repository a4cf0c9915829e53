"""The kernels that decode weights as they multiply: every decoder in every kind of tiling."""

import math
from functools import partial

import pytest
import torch

import narrowlab as nl
from narrowlab.numerics import packing
from narrowlab.numerics.swizzle import padded_shape
from narrowlab.ops import PackedWeight, codebook, weight_only
from narrowlab.ops.codebook import CodebookWeight
from narrowlab.ops.decoding import planner, tiled
from narrowlab.ops.decoding.tiling import Tiling
from narrowlab.ops.dispatch import Impl, Op, trace
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.scaled_gemm import packed, scaled_gemm
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.target import target_of
from support import dense, error, tokens

pytestmark = pytest.mark.gpu

BF16, FP16 = torch.bfloat16, torch.float16
FLOAT = ["nvfp4", "int8", *(("int4", group) for group in (32, 64, 128))]
FLOAT += [("codebook", bits) for bits in (1, 3, 4, 5, 8)]
INTEGER = [("levels", 3), ("levels", 4), "ternary", *(("packed", bits) for bits in range(2, 9))]
# With each, a product that leaves its tiles, its chunks and its parts of K unfilled.
CASES = {
    "teams": (Tiling(32, 4, teams=2, ring=2), 70, 37, FP16),
    "deep": (Tiling(16, 8, chunk=256, ring=2), 5, 260, BF16),
    "repeats": (Tiling(16, 4, teams=2, repeats=2, ring=2), 33, 202, BF16),
    "cluster": (Tiling(64, 8, teams=2, split=3, ring=2), 61, 132, BF16),
    "long": (Tiling(128, 8, split=2, ring=2, slices=8), 150, 132, BF16),
    "fifths": (Tiling(104, 8, ring=2, slices=8), 215, 132, BF16),
    "shared": (Tiling(256, 8, share=2, ring=2), 133, 132, FP16),
    "walking": (Tiling(256, 8, share=2, ring=2), 700, 9092, BF16),
}


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8, device="cuda")


def sizes(*shape):
    return torch.rand(shape, device="cuda") + 0.1


def problem(kind, m, n, dtype, activation):
    """The op, how it describes a product, and its arguments."""
    name, number = kind if isinstance(kind, tuple) else (kind, 0)
    k = 1024 + (number if name == "int4" else 32)  # an odd number of groups
    if name not in ("nvfp4", "int8", "int4"):
        activation = None
    n *= 2 if activation == "swiglu" else 1
    x, bias = tokens(m, k, device="cuda", dtype=dtype), tokens(n, device="cuda", dtype=dtype)
    a = Matrix("int8", k, random_bytes(m, k).view(torch.int8), sizes(m) / 100)
    if name in ("codebook", "levels"):
        indices, centroids = random_bytes(n * k * number // 8), sizes(2**number) - 0.6
        weight = CodebookWeight(indices, sizes(n).bfloat16(), centroids, number, n, k)
        if name == "codebook":
            return codebook.linear, codebook.cuda.product, (x, weight, bias)
        weight = weight._replace(centroids=(250 * centroids).char(), step=sizes(1) / 100)
        return codebook.linear_int8, codebook.cuda.product_int8, (a, weight, bias, dtype)
    if name in ("packed", "ternary"):
        bits = number or 2
        codes = random_bytes(n, k, high=2**bits - 1)
        codes = packing.pack_bits(codes, bits) if number else packing.pack_trits(codes)
        ratios = (sizes(n, k // 32) - 0.1) * 127 / (2 ** (bits - 1) - 1) if bits < 8 else None
        weight = Matrix(name, k, codes, sizes(n) / 100, None, ratios, bits)
        return scaled_gemm, packed.product, (a, weight, bias, dtype)
    if name == "int8":
        weight = PackedWeight(random_bytes(n, k).view(torch.int8), sizes(n) / 1000)
    elif name == "int4":
        weight = PackedWeight(random_bytes(n, k // 2), (sizes(n, k // number) / 100).half())
    else:
        block_scales = random_bytes(*padded_shape(n, k // 16), high=127)
        weight = PackedWeight(random_bytes(n, k // 2), sizes(1) / 5000, block_scales)
    return weight_only.linear, weight_only.cuda.product, (x, weight, bias, activation)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", FLOAT + INTEGER, ids=str)
def test_a_tiling_agrees_with_the_reference_and_writes_only_its_output(kind, case):
    tiling, m, n, dtype = CASES[case]
    tiling = tiling._replace(slices=4) if kind in INTEGER else tiling  # already a whole chunk
    if kind in INTEGER and tiling.tokens % 16:
        pytest.skip("integer products take tokens by sixteen")
    is_hopper = target_of(torch.device("cuda", 0)).capability == HOPPER
    if tiling.repeats > 1 if is_hopper else tiling.split * tiling.share > 1:
        pytest.skip("this GPU's kernel has no such tiling")
    activation = {"teams": "gelu", "repeats": "swiglu", "cluster": "swiglu"}.get(case)
    op, product, arguments = problem(kind, m, n, dtype, activation)
    only = Impl("tiled", planner(partial(tiled, tiling=tiling), product))
    guarded = torch.full((m + 2, n), math.nan, dtype=dtype, device="cuda")
    try:
        y = Op(op.name, op.reference, op.outputs, only, sample=op.sample)(
            *arguments, impl="tiled", out=guarded[1:-1]
        )
    except ValueError as refusal:
        if "shared memory" not in str(refusal):
            raise
        pytest.skip("it does not fit this GPU")
    rounds_weights = kind not in ("nvfp4", "int8")
    allowed = 0 if kind in INTEGER else 2**-7 if rounds_weights else 1e-3
    assert error(y, op.reference(*arguments)) <= allowed
    assert guarded[0].isnan().all() and guarded[-1].isnan().all()


@pytest.mark.parametrize("name", ["w4a16", "w8a16", "int4g128", "codebook4", "convrotint4"])
@pytest.mark.parametrize("m", [4, 8, 16, 100, 512])
def test_a_layer_holds_no_decoded_weight_and_repeats_its_bits(name, m):
    layer = nl.quantize(dense(4096, 4096, device="cuda"), name)
    x = tokens(m, 4096, device="cuda")
    first = layer(x)
    with trace(reference_only=True):
        assert error(first, layer(x)) < 2**-7
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    again = layer(x)
    assert torch.cuda.max_memory_allocated() - before < 3 * x.nbytes
    assert torch.equal(again, first) and all(torch.equal(layer(x), first) for _ in range(20))
    # A token's result does not depend on its place among the others.
    assert torch.equal(layer(x.flip(0)).flip(0), first)
