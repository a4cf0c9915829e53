"""Every format, by name."""

from functools import cache, reduce
from pkgutil import resolve_name
from typing import Any

from narrowlab.formats import codecs
from narrowlab.formats.base import Bfloat16, Format
from narrowlab.formats.codebook import Codebook, CodebookA4
from narrowlab.formats.custom import LIVE, Custom
from narrowlab.formats.scaled import Scaled
from narrowlab.formats.weight_only import WeightOnly
from narrowlab.ops.weight_only.public import FORMATS as WEIGHT_ONLY
from narrowlab.results.wording import suggest

AnyFormat = Format

BF16 = Bfloat16()

# A format listed here joins the hazard tests and the memory study's defaults.
OURS: tuple[Format, ...] = (
    Scaled("convrot8", codecs.Int8Rows(), "int8"),
    Scaled("convrotint8", codecs.PackedRows(8), "int8"),
    *(Scaled(f"convrotint{bits}", codecs.PackedGroups(bits), "int8") for bits in range(7, 1, -1)),
    Scaled("convrotbitnet", codecs.Ternary(), "int8"),
    Scaled("convrotcomfyw4a4", codecs.PackedRows(4), "int4", k_multiple=256),
    Scaled("convrot4", codecs.Nvfp4(is_convrot=True), "nvfp4"),
    Scaled("w8a8fp8", codecs.E4m3Rows(), "e4m3", rotation=1),
    Scaled("w4a4", codecs.Nvfp4(), "nvfp4", rotation=1),
    *(WeightOnly(name, *kind) for name, kind in WEIGHT_ONLY.items()),
    *(Codebook(f"codebook{bits}", bits) for bits in range(8, 0, -1)),
    *(CodebookA4(f"codebook{bits}a4", bits) for bits in (4, 3, 2)),
)
E5M2 = Scaled("comfy_e5m2", codecs.E5m2Rows(), None, rotation=1)

# Other libraries' formats are plug-ins, which stand on this layer and so are found by name.
LIBRARY_FORMATS: tuple[Format, ...] = (
    *resolve_name("narrowlab.integrations.torchao:FORMATS"),
    *resolve_name("narrowlab.integrations.quanto:FORMATS"),
)
BY_NAME = {format.name: format for format in (BF16, *OURS, *LIBRARY_FORMATS)}


def resolve(format: Any) -> Format:
    """The format that a name or a researcher's object stands for."""
    if isinstance(format, str):
        return _named(format.strip().lower())
    if isinstance(format, Format):
        return format
    custom = Custom(format)
    if custom.name.lower() in (*BY_NAME, E5M2.name):
        raise ValueError(f"{custom.name!r} is a built-in format; give yours another name")
    return custom


def from_handle(handle: str) -> Format:
    return LIVE.get(handle) or _named(handle)


@cache
def _named(name: str) -> Format:
    stem, *options = name.split("+")
    format = E5M2 if stem == E5M2.name else BY_NAME.get(stem)
    if isinstance(format, Scaled):
        return reduce(Scaled.variant, options, format)
    if format is None or options:
        raise ValueError(f"there is no format {name!r}; {suggest(name, BY_NAME)}")
    return format
