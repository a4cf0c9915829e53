"""Hazards in the inputs and the weight: their shapes, strides and values."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from narrowlab.bench import layers
from narrowlab.bench.error import relative_error
from narrowlab.hazards.subject import (
    ROWS,
    K,
    Subject,
    expect,
    expect_close,
    expect_refusal,
    expect_small,
)
from narrowlab.nn.storage import resident_bytes
from narrowlab.results.wording import few

LEADING = ((0,), (1,), (16,), (17,), (33,), (), (2, 3), (2, 0), (2, 1, 3))
ODD_LAYERS = ((100, 48), (257, 48), (10944, 37), (256, 1), (48, 37))  # K, N
MAGNITUDES = (  # the dtype, the weights' σ, the tokens' σ
    (torch.bfloat16, 0.0002, 1),
    (torch.float16, 0.02, 0.001),
    (torch.float16, 0.0002, 100),
    (torch.float16, 2, 100),
    (torch.float32, 0.02, 1),
)


def round_trip(subject: Subject) -> str:
    dense = subject.dense(128, bias=False)
    layer = subject.converted(dense)
    error = relative_error(layer.decode(torch.float32), dense.weight)
    bits = 8 * resident_bytes(layer) / dense.weight.numel()
    expect(error < 1, f"a Gaussian weight comes back with an error of {error:.0%}")
    expect(bits <= 16, f"it stores {bits:.1f} bits a weight, so nl.quantize skips 16-bit layers")
    return f"{bits:.2f} bits a weight, with an error of {error:.2%} on a Gaussian one"


def second_rounding(subject: Subject) -> str:
    """A merge, fused projections and `nl.dequantize` all quantize what was quantized before."""
    for k in (K, 3 * K):
        dense = subject.dense(k=k, dtype=torch.float32, bias=False)
        dense.weight[0, 0] *= 4  # whose block sets a scale, and may be clipped
        decoded = subject.converted(dense).decode()
        slack = 0 if subject.is_built_in else relative_error(decoded, dense.weight) / 4
        for dtype, rounding in ((torch.float32, 1e-5), (torch.bfloat16, 2**-8)):
            subject.trying = f"quantizing its own decoded weight, in {dtype} with K={k}"
            again = subject.converted(layers.frozen_linear(decoded.to(dtype)))
            expect_close(again.decode(torch.float32), decoded, rounding + slack)
    return "quantizing a decoded weight gives it back"


def product(subject: Subject) -> str:
    dense = subject.dense()
    check = layers.LayerCheck(dense, subject.converted(dense), subject.format)
    checked = check.inference(subject.random(64, K))
    return f"{checked.metrics['kernel_error']:.2%} from its reference; {checked.impl}"


def shapes(subject: Subject) -> str:
    dense, rows, declined = subject.dense(), subject.random(40, K), []
    layer = subject.converted(dense)
    for leading in LEADING:
        subject.trying = f"an input of shape {(*leading, K)}"
        x = rows[: (count := torch.Size(leading).numel())].view(*leading, K)
        expect((y := layer(x)).shape == (*leading, subject.n), f"the output is {tuple(y.shape)}")
        expect_small(subject.error(dense, x), subject.tolerance)
        is_close = torch.allclose(y.view(-1, subject.n), layer(rows)[:count], 2**-7, 1e-4)
        expect(is_close or not subject.is_built_in, "its rows differ from those of a longer input")
    for k, n in ODD_LAYERS:
        subject.trying = f"K={k}, N={n} (pad it, or decline it in why_not)"
        if subject.format.why_not(subject.format.padded((n, k))):
            declined.append(f"{k}→{n}")
        else:
            _odd_layer(subject, n, k)
    expect(not (declined and subject.is_built_in), f"it declines {few(declined)}")
    subject.trying = "an input of the wrong width or type"
    expect_refusal(partial(layer, rows[:ROWS, :128]), f"(..., {K})", f"({ROWS}, 128)")
    expect_refusal(partial(layer, rows.long()), "int64")
    odd = f"it declines {few(declined, 4)}" if declined else "odd K and N"
    return f"0 to 33 rows in 1 to 4 dimensions; {odd}"


def _odd_layer(subject: Subject, n: int, k: int) -> None:
    dense, x = subject.dense(n, k, bias=False), subject.random(65, k)
    # In a researcher's format a longer row may have a larger maximum, and so a larger error.
    expect_small(subject.error(dense, x), subject.tolerance * (1 if subject.is_built_in else 2))
    layer, upstream = subject.converted(dense), subject.random(65, n)
    expect(layer.weight.shape == (n, k), f"its weight reads as {tuple(layer.weight.shape)}")
    with torch.enable_grad():
        layer(x.requires_grad_()).backward(upstream)
    assert x.grad is not None
    expect_close(x.grad, upstream.float() @ layer.decode(torch.float32), layers.KERNEL_TOLERANCE)
    expect_refusal(partial(layer, subject.random(1, k + 1)), f"(..., {k})")


def layout(subject: Subject) -> str:
    layer, wide = subject.example()[0], subject.random(600, 2 * K + 8)
    views = {
        "a transposed": wide[:K, :ROWS].T,
        "a sliced": wide[::40, 8::2],
        "an expanded": wide[0, :K].expand(5, K),
        "an unaligned": wide.flatten()[1 : 1 + ROWS * K].view(ROWS, K),
    }
    for kind, view in views.items():
        subject.trying = f"{kind} input"
        subject.expect_same(layer(view), layer(view.clone(memory_format=torch.contiguous_format)))
    return "transposed, sliced, expanded and unaligned inputs equal their copies"


def zeros(subject: Subject) -> str:
    weight, x = subject.random(subject.n, K, sigma=0.02), subject.random(ROWS, K)
    weight[5] = x[3] = 0
    for kind, values in (("a zero row", weight), ("a zero weight", torch.zeros_like(weight))):
        subject.trying = f"a zero token and {kind}"
        y = subject.converted(layers.frozen_linear(values))(x)
        expect(y.isfinite().all(), "the output holds NaN or infinity; is a scale 0?")
        expect(not (y[3].any() or y[:, ~values.any(1)].any()), "their outputs are not zero")
    subject.trying = "small weights beside a block of zeros"
    dense = subject.dense(k=2 * K, sigma=0.0002)
    dense.weight[:, :K] = 0
    subject.expect_usual(subject.converted(dense).decode(), dense.weight)
    return "a zero token, row or weight gives zeros, and a block of zeros coarsens nothing"


def magnitudes(subject: Subject) -> str:
    for dtype, weights, tokens in MAGNITUDES:
        subject.trying = f"{dtype} weights of σ={weights} and tokens of σ={tokens}"
        dense = subject.dense(dtype=dtype, sigma=weights, bias=False)
        x = subject.random(ROWS, K, dtype=dtype, sigma=tokens)
        expect_small(subject.error(dense, x), subject.tolerance)
    return "the usual error on tiny and large values, in bf16, fp16 and fp32"


def bad_token(subject: Subject) -> str:
    layer, x = subject.example()
    clean, tolerance = layer(x), 0 if subject.is_built_in else subject.tolerance
    for poison in (torch.nan, torch.inf):
        x[0, 7] = poison
        subject.trying = f"{poison} in one token"
        finite = (y := layer(x))[0].isfinite()
        expect(not (finite.any() if subject.is_built_in else finite.all()), "its own row hides it")
        expect(relative_error(y[1:], clean[1:]) <= tolerance, "it spoils other rows")
    return "NaN or infinity in a token shows in its own row alone"


def old_memory(subject: Subject) -> str:
    dense, x = subject.dense(), subject.random(ROWS, K)
    expected = (layer := subject.converted(dense))(x)
    subject.trying = "with new tensors full of litter"
    with _littered():
        subject.expect_same(subject.converted(dense)(x), expected)
    subject.trying = "with freed memory full of litter"
    sizes = [2**power for power in range(8, 22)] * 8
    litter = [x.new_full((size,), 0x7F, dtype=torch.uint8) for size in sizes]
    del litter
    subject.expect_same(layer(x), expected)
    return "the result does not depend on what torch.empty holds"


@contextmanager
def _littered() -> Iterator[None]:
    """In this mode torch fills new tensors with NaN, or with the largest integer."""
    strict = torch.are_deterministic_algorithms_enabled()
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(strict, warn_only=warns)
