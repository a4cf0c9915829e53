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

from narrowlab.ops.producers.calls import Produced, shortcuts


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
    given, fixed = (act_scale, None) if isinstance(act_scale, Tensor) else (None, act_scale)
    if not (isinstance(scale, tuple) or isinstance(shift, tuple)):
        options = norm, eps, out_format, fixed, impl
        return shortcuts.run((x, None, weight, scale, shift, inv_s, given), options, out)
    (scales, scale_extras, scale_index), (shifts, shift_extras, shift_index) = (
        _parts(scale),
        _parts(shift),
    )
    tensors = x, None, weight, scales, shifts, inv_s, given, *scale_extras, *shift_extras
    return shortcuts.run(
        tensors, (norm, eps, out_format, fixed, impl, scale_index, shift_index), out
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
    return _unmodulated("gelu", x, None, out_format, act_scale, inv_s, out, impl)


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
    return _unmodulated("swiglu", gate, up, out_format, act_scale, inv_s, out, impl)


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
    return _unmodulated("plain", x, None, out_format, act_scale, inv_s, out, impl)


def _parts(term: Modulation) -> tuple[Any, tuple[Tensor | None, Tensor | None], int | None]:
    """The values, their table and factor, and the index."""
    if isinstance(term, FromTable):
        return term.temb, (term.table, None), term.index
    if isinstance(term, FromFp8):
        return term.codes, (None, term.factor), None
    return term, (None, None), None


def _unmodulated(
    source: str,
    x: Tensor,
    up: Tensor | None,
    out_format: str | None,
    act_scale: ActScale,
    inv_s: Tensor | None,
    out: Produced | None,
    impl: str,
) -> Produced:
    given, fixed = (act_scale, None) if isinstance(act_scale, Tensor) else (None, act_scale)
    tensors = x, up, None, None, None, inv_s, given
    return shortcuts.run(tensors, (source, 0.0, out_format, fixed, impl), out)
