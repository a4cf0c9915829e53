"""E4M3, E5M2 and E2M1 as uint8 codes, by arithmetic alone, since MPS has no FP8 type."""

import torch
from torch import Tensor

E4M3_MAX = 448.0
E2M1_MAX = 6.0


def encode_e4m3(x: Tensor) -> Tensor:
    """Round fp32 to the nearest E4M3 value, ties to even, saturating at ±448."""
    magnitude = x.abs().clamp_(max=E4M3_MAX)
    bits = magnitude.view(torch.int32)
    # Round away 20 of fp32's 23 fraction bits, then move the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (magnitude * 2**9).round_()
    codes = torch.where(magnitude < 2**-6, subnormal.to(torch.uint8), normal.to(torch.uint8))
    return codes.masked_fill_(x.isnan(), 0x7F) | (x.signbit().to(torch.uint8) << 7)


def decode_e4m3(codes: Tensor) -> Tensor:
    """The fp32 values of E4M3 codes."""
    wide = codes.to(torch.int16)
    magnitude = wide & 0x7F
    # The same fields inside an fp16 give the value over 2⁸, subnormals included.
    half = ((magnitude << 7) | ((wide >> 7) << 15)).view(torch.float16)
    return half.float().mul_(2**8).masked_fill_(magnitude == 0x7F, torch.nan)


def decode_e5m2(codes: Tensor) -> Tensor:
    """The fp32 values of E5M2 codes, each of which is the high byte of an fp16."""
    return (codes.to(torch.int16) << 8).view(torch.float16).float()


def encode_e2m1(x: Tensor) -> Tensor:
    """The nearest E2M1 nibble, midpoints toward zero, saturating at ±6."""
    magnitude = x.abs().clamp_(max=E2M1_MAX)
    # The grid steps by 0.5 up to 2, by 1 up to 4 and by 2 beyond; the lowest index is the true one.
    index = (magnitude * 2 - 0.5).ceil_()
    index = torch.minimum(index, (magnitude - 0.5).ceil_().add_(2))
    index = torch.minimum(index, (magnitude / 2 - 0.5).ceil_().add_(4))
    return index.to(torch.uint8) | ((x < 0).to(torch.uint8) << 3)


def round_e2m1(magnitudes: Tensor) -> Tensor:
    """The values that `encode_e2m1` gives to fp32 magnitudes, which are overwritten."""
    steps = torch.where(magnitudes > 4, 2.0, torch.where(magnitudes > 2, 1.0, 0.5))
    return magnitudes.clamp_(max=E2M1_MAX).div_(steps).sub_(0.5).ceil_().mul_(steps)


def decode_e2m1(nibbles: Tensor) -> Tensor:
    """The fp32 values of E2M1 nibbles."""
    wide = nibbles.to(torch.int16)
    # As for E4M3: inside an fp16 the fields give the value over 2¹⁴.
    half = (((wide & 7) << 9) | ((wide >> 3) << 15)).view(torch.float16)
    return half.float().mul_(2**14)
