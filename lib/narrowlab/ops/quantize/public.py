"""The producers as users call them. docs/producers.md is their manual.

All of them take x of shape (..., D) in bf16, fp16 or fp32, compute in fp32, and round once to the
dtype of x before anything is rotated or quantized. They share these arguments:

out_format: None, "bf16", "fp16" or "fp32" for a tensor. For `Activations`: "fp8", "nvfp4", "int8"
    or "int4", each also as "rotated_int8" and so on. A layer's `input_format` names what it takes.
act_scale: for FP8 and NVFP4, a number or a one-element fp32 tensor, or "token" to find each
    token's own. By default NVFP4 takes 1, and the others each token's own.
inv_s: (D,) gains for the channels, as in AWQ, applied after the rounding.
out: an earlier result to write into. It must not overlap an input.
"""

from typing import Any, NamedTuple

from torch import Tensor

from narrowlab.ops.quantize.activations import Activations
from narrowlab.ops.quantize.checks import ALIASES, FLOAT_FORMATS, check_scale, producer


class FromTable(NamedTuple):
    """A scale or shift that is temb[..., index, :] + table[index], added in fp32."""

    temb: Tensor  # (..., chunks, D)
    table: Tensor  # (chunks, D)
    index: int  # type: ignore[assignment]


class FromFp8(NamedTuple):
    """A scale or shift that is E4M3 codes times a factor."""

    codes: Tensor  # float8_e4m3fn, or its bytes as uint8
    factor: Tensor  # one fp32 element


Modulation = Tensor | FromTable | FromFp8 | None
ActScale = Tensor | float | str | None
Produced = Tensor | Activations


def adaln(
    x: Tensor,
    scale: Modulation = None,
    shift: Modulation = None,
    *,
    norm: str = "layer",
    weight: Tensor | None = None,
    eps: float = 1e-5,
    out_format: str | None = None,
    act_scale: ActScale = None,
    inv_s: Tensor | None = None,
    out: Produced | None = None,
    impl: str = "auto",
) -> Any:
    """norm(x)·weight·(1 + scale) + shift, where `norm` is "layer" or "rms".

    `scale` and `shift` each hold D values in all, for each batch item, or for each token.
    """
    if norm not in ("layer", "rms"):
        raise ValueError(f'norm must be "layer" or "rms", not {norm!r}')
    return _produce(
        norm, x, out_format, act_scale, inv_s, out, impl, None, weight, scale, shift, eps
    )


def gelu(
    x: Tensor,
    *,
    out_format: str | None = None,
    act_scale: ActScale = None,
    inv_s: Tensor | None = None,
    out: Produced | None = None,
    impl: str = "auto",
) -> Any:
    """GELU in its tanh form."""
    return _produce("gelu", x, out_format, act_scale, inv_s, out, impl)


def swiglu(
    gate: Tensor,
    up: Tensor,
    *,
    out_format: str | None = None,
    act_scale: ActScale = None,
    inv_s: Tensor | None = None,
    out: Produced | None = None,
    impl: str = "auto",
) -> Any:
    """silu(gate)·up. The two may be halves of one tensor, which are read where they lie."""
    if up is None:
        raise TypeError("up must be a tensor, not None")
    return _produce("swiglu", gate, out_format, act_scale, inv_s, out, impl, up)


def quantize(
    x: Tensor,
    *,
    out_format: str | None,
    act_scale: ActScale = None,
    inv_s: Tensor | None = None,
    out: Produced | None = None,
    impl: str = "auto",
) -> Any:
    """x itself, quantized once for all the layers that read it."""
    return _produce("plain", x, out_format, act_scale, inv_s, out, impl)


def activate(
    x: Tensor,
    up: Tensor | None = None,
    passed: Tensor | None = None,
    *,
    is_done: bool = False,
    out_format: str | None,
    act_scale: ActScale = None,
) -> Any:
    """For fused blocks: `gelu`, or with `up` `swiglu`, after the columns of any `passed`.

    If it `is_done`, `x` is the activation's result already.
    """
    source = "plain" if is_done else "gelu" if up is None else "swiglu"
    return _produce(source, x, out_format, act_scale, None, None, "auto", up, passed=passed)


def _produce(
    source: str,
    x: Tensor,
    format: str | None,
    act_scale: ActScale,
    inv_s: Tensor | None,
    out: Produced | None,
    impl: str,
    up: Tensor | None = None,
    weight: Tensor | None = None,
    scale: Modulation = None,
    shift: Modulation = None,
    eps: float = 0.0,
    passed: Tensor | None = None,
) -> Produced:
    """Spreads the arguments out, since a compiled graph holds no unions."""
    format = format and ALIASES.get(format, format)
    is_float = format is None or format in FLOAT_FORMATS
    is_fitting = isinstance(out, Activations) and out[3:] == (format, x.dtype)
    if not (is_float or out is None or is_fitting):
        found = f"{out[3]} of {out[4]}" if isinstance(out, Activations) else type(out).__name__
        raise ValueError(f"out must be Activations in {format} of {x.dtype}, not {found}")
    if isinstance(act_scale, Tensor):
        check_scale(act_scale)
        scaling: tuple[Any, ...] = act_scale, None, False
    else:
        scaling = (None, None, True) if act_scale == "token" else (None, act_scale, False)
    terms = _parts(scale) + _parts(shift)
    made = producer(
        x, format, passed, up, inv_s, weight, *terms, *scaling, source, eps, impl, out=out
    )
    if out is not None or is_float:
        return made[0] if out is None else out
    return Activations(made[0], made[1], made[2] if made[2:] else None, str(format), x.dtype)


def _parts(term: Modulation) -> tuple[Any, ...]:
    """Its values, their table and its row, and their factor."""
    if isinstance(term, FromFp8):
        return term.codes, None, None, term.factor
    return (*term, None) if isinstance(term, FromTable) else (term, None, None, None)
