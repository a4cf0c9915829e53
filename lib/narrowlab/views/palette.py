"""One colour for each format, the same in every chart of every report."""

import colorsys
import zlib

# Rotated integers run from blue to green as they narrow, and codebooks from plum to rose;
# torchao is warm and quanto is brown.
COLOURS = {
    "bf16": "#7b8494",
    "fp16": "#7b8494",
    "fp32": "#7b8494",
    "convrot8": "#1d5fd6",
    "convrot8+backward=int8": "#6c3fd1",
    "convrotint8": "#14337f",
    "convrotint7": "#5aa2f2",
    "convrotint6": "#12b0cf",
    "convrotint5": "#0b6f80",
    "convrotint4": "#12a37f",
    "convrotint3": "#63b934",
    "convrotint2": "#1f6b2c",
    "convrotbitnet": "#a3b414",
    "convrotcomfyw4a4": "#4b4f9c",
    "convrot4": "#8a4fe0",
    "w4a4": "#c58af0",
    "w8a8fp8": "#d6409f",
    "w8a16": "#2f8f9d",
    "w4a16": "#6f7f1e",
    "int4g128": "#45269c",
    "int4g64": "#7d68c4",
    "int4g32": "#2c1863",
    "codebook8": "#3b0a45",
    "codebook7": "#560f5e",
    "codebook6": "#721477",
    "codebook5": "#8f1a8e",
    "codebook4": "#ad24a0",
    "codebook3": "#c447b0",
    "codebook2": "#d16cbd",
    "codebook1": "#d98cc6",
    "codebook4a4": "#5c2440",
    "codebook3a4": "#8a4468",
    "codebook2a4": "#b06f90",
    "float8": "#e8b010",
    "fp8": "#f59a3c",
    "fp8_row": "#e0521b",
    "int8": "#b3192f",
    "nvfp4_cutlass": "#f2798f",
    "nvfp4_triton": "#8f1d5a",
    "qfloat8": "#8c5a2b",
    "qint8": "#c29a6b",
    "qint4": "#57381a",
    # The kernels that the FFN study compares within one format.
    "auto": "#1d5fd6",
    "mma": "#5aa2f2",
    "tiled": "#14337f",
    "simt": "#12a37f",
    "decoded": "#8a4fe0",
    "tinygemm": "#e0521b",
    "torchao int4": "#e0521b",
    "humming_int4": "#e8b010",
    "humming_nvfp4": "#f2798f",
    "humming_int8": "#8c5a2b",
    "codebook": "#ad24a0",
    "convrotint": "#5aa2f2",
    # The verdicts of a comparison.
    "same": "#7b8494",
    "inconclusive": "#e8a010",
    "faster": "#12a37f",
    "slower": "#b3192f",
    "drifted": "#5aa2f2",
    "less accurate": "#ad24a0",
    "larger": "#e0521b",
    "better": "#63b934",
    # The producer study's.
    "fused": "#1d5fd6",
    "chain": "#e0521b",
    "compiled chain": "#b3192f",
    "cast": "#7b8494",
    # The attention study's.
    "cuDNN": "#7b8494",
    "flash": "#b4bac4",
    "pv=fp8": "#1d5fd6",
    "pv=bf16": "#12b0cf",
    "comfy-kitchen": "#e8b010",
    "SageAttention": "#e0521b",
    # The codebook study's ways to use one packed weight.
    "packed": "#ad24a0",
    "decode_each_call": "#e8b010",
}


def colour(name: str) -> str:
    """Any other name gets a hue from its checksum."""
    if known := COLOURS.get(name) or COLOURS.get(name.partition(" ")[0]):  # as `convrot8 fused`
        return known
    channels = colorsys.hls_to_rgb(zlib.crc32(name.encode()) % 360 / 360, 0.42, 0.6)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
