"""Hazards in the inputs: their shapes, strides and values."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from narrowlab.bench import layers
from narrowlab.bench.error import relative_error
from narrowlab.bench.runner import Skipped
from narrowlab.hazards.subject import (
    ROWS,
    K,
    N,
    Subject,
    expect,
    expect_close,
    expect_equal,
    expect_small,
)
from narrowlab.nn.storage import resident_bytes
from narrowlab.results.wording import few

ODD_LAYERS = ((100, 48), (257, 48), (10944, 37), (256, 1))  # K, N
MAGNITUDES = (  # the dtype, the weights' σ, the tokens' σ
    (torch.bfloat16, 0.0002, 1),
    (torch.float16, 0.02, 0.001),
    (torch.float16, 0.0002, 100),
    (torch.float16, 2, 100),
    (torch.float32, 0.02, 1),
)
WIDE = 3072


def round_trip(subject: Subject) -> str:
    dense = layers.frozen_linear(subject.random(N, K, sigma=0.02))
    layer = subject.converted(dense)
    error = relative_error(layers.decoded_weight(layer), dense.weight)
    bits = 8 * resident_bytes(layer) / (N * K)
    expect(error < 1, f"a Gaussian weight comes back with an error of {error:.0%}")
    expect(bits <= 16, f"it stores {bits:.1f} bits a weight, so nl.quantize skips 16-bit layers")
    return f"{bits:.2f} bits a weight, with an error of {error:.2%} on a Gaussian one"


def product(subject: Subject) -> str:
    dense = subject.dense()
    check = layers.LayerCheck(dense, subject.converted(dense), subject.format)
    checked = check.inference(subject.random(64, K))
    return f"{checked.metrics['kernel_error']:.2%} from its reference; {checked.impl}"


def shapes(subject: Subject) -> str:
    tolerance, dense, declined = subject.tolerance(), subject.dense(), []
    for leading in ((0,), (1,), (16,), (17,), (33,), (), (2, 3), (2, 1, 3)):
        subject.trying = f"an input of shape {(*leading, K)}"
        expect_small(subject.error(dense, subject.random(*leading, K)), tolerance)
    for k, n in ODD_LAYERS:
        subject.trying = f"K={k}, N={n} (pad it, or decline it in why_not)"
        if subject.format.why_not((n, k)):
            declined.append(f"{k}→{n}")
        else:  # a longer row has a larger maximum, and a single one averages nothing out
            expect_small(subject.error(subject.dense(n, k), subject.random(65, k)), 2 * tolerance)
    odd = f"it declines {few(declined, 4)}" if declined else "odd K and N"
    return f"0 to 33 rows in 1 to 4 dimensions; {odd}"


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
        expect_equal(layer(view), layer(view.clone(memory_format=torch.contiguous_format)))
    return "transposed, sliced, expanded and unaligned inputs equal their copies"


def zeros(subject: Subject) -> str:
    weight, x = subject.random(N, K, sigma=0.02), subject.random(ROWS, K)
    weight[5] = x[3] = 0
    for kind, values in (("a zero row", weight), ("a zero weight", torch.zeros_like(weight))):
        subject.trying = f"a zero token and {kind}"
        y = subject.converted(layers.frozen_linear(values))(x)
        expect(y.isfinite().all(), "the output holds NaN or infinity; is a scale 0?")
        expect(not (y[3].any() or y[:, 5].any()), "their outputs are not zero")
    return "a zero token, row or weight gives zeros"


def magnitudes(subject: Subject) -> str:
    tolerance = subject.tolerance()
    for dtype, weights, tokens in MAGNITUDES:
        subject.trying = f"{dtype} weights of σ={weights} and tokens of σ={tokens}"
        dense = layers.frozen_linear(subject.random(N, K, dtype=dtype, sigma=weights))
        x = subject.random(ROWS, K, dtype=dtype, sigma=tokens)
        expect_small(subject.error(dense, x), tolerance)
    return "the usual error on tiny and large values, in bf16, fp16 and fp32"


def bad_token(subject: Subject) -> str:
    tolerance, (layer, x) = subject.tolerance(), subject.example()
    clean = layer(x)
    for poison in (torch.nan, torch.inf):
        x[0, 7] = poison
        subject.trying = f"{poison} in one token"
        y = layer(x)
        expect(not y[0].isfinite().all(), "its own row hides it")
        expect(relative_error(y[1:], clean[1:]) <= tolerance, "it spoils other rows")
    return "NaN or infinity in a token shows in its own row alone"


def old_memory(subject: Subject) -> str:
    dense, x = subject.dense(), subject.random(ROWS, K)
    expected = subject.converted(dense)(x)
    subject.trying = "with new tensors full of litter"
    with _littered():
        expect_equal(subject.converted(dense)(x), expected)
    return "the result does not depend on what torch.empty holds"


def size(subject: Subject) -> str:
    subject.require_cuda()
    rows, tolerance = 2**31 // WIDE + 200, subject.tolerance()
    try:
        for n, k in ((N, WIDE), (WIDE, K)):
            subject.trying = f"{rows}×{k}→{n}"
            layer = subject.converted(subject.dense(n, k))
            x = torch.randn(rows, k, device=subject.device, dtype=torch.bfloat16)
            expect_close(layer(x)[-ROWS:], layer(x[-ROWS:]), tolerance)
    except torch.OutOfMemoryError:
        raise Skipped("it does not fit in this GPU's free memory") from None
    del x
    torch.cuda.empty_cache()
    return "the last rows beyond 2³¹ elements are right"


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
