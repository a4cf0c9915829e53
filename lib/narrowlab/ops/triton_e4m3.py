"""E4M3 held as uint8, inside a Triton kernel. Ampere has no instructions for it."""

import triton
import triton.language as tl


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """Inside an fp16, the fields of E4M3 give its value over 2⁸."""
    bits = codes.to(tl.int16)
    tiny = ((bits & 127) << 7 | (bits >> 7) << 15).to(tl.float16, bitcast=True)
    return tl.where(bits & 127 == 127, float("nan"), tiny.to(tl.float32) * 256.0)


@triton.jit
def encode_e4m3(values: tl.tensor) -> tl.tensor:
    """Saturating. Adding 2²⁰ times its binade rounds a magnitude, and leaves its steps low."""
    size = tl.minimum(tl.abs(values), 448.0)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 121)
    rounded = size + ((exponent + 20) << 23).to(tl.float32, bitcast=True)
    code = (rounded.to(tl.int32, bitcast=True) & 31) + (exponent - 121) * 8
    sign = values.to(tl.int32, bitcast=True) >> 24 & 128
    return tl.where(values != values, 127, code | sign).to(tl.uint8)
