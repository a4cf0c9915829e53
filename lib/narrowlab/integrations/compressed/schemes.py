"""compressed-tensors' schemes, and the formats of ours that compute the same."""

from typing import Any

from pydantic import BaseModel, model_validator

from narrowlab.formats.base import Format
from narrowlab.formats.codebook import Codebook
from narrowlab.formats.codecs import Nvfp4
from narrowlab.formats.scaled import Scaled

INT8 = "convrot8+rotation=1"
WEIGHT_ONLY = "+activations=none"
GROUPS = 128, 64, 32


class Arguments(BaseModel):
    """How the weights or the activations of a layer are quantized."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str = "tensor"
    group_size: int | None = None
    dynamic: bool | str = False
    actorder: bool | str | None = None

    @model_validator(mode="before")
    @classmethod
    def _infer_strategy(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and not fields.get("strategy"):
            size = fields.get("group_size")
            return fields | {"strategy": {None: "tensor", -1: "channel"}.get(size, "group")}
        return fields

    @property
    def kind(self) -> str:
        return f"{self.type.lower()}{self.num_bits}"

    @property
    def is_reordered(self) -> bool:
        """Whether a column's group has to be looked up."""
        return self.actorder in (True, "group", "dynamic")

    def __str__(self) -> str:
        size = f" of {self.group_size}" if "group" in self.strategy else ""
        order = " in activation order" * self.is_reordered
        return f"{'asymmetric ' * (not self.symmetric)}{self.kind} by {self.strategy}{size}{order}"


class Scheme(BaseModel):
    targets: list[str] = []
    weights: Arguments | None = None
    input_activations: Arguments | None = None
    output_activations: Arguments | None = None
    format: str | None = None

    def __str__(self) -> str:
        sides = {"inputs": self.input_activations, "outputs": self.output_activations}
        return f"weights in {self.weights or 'floats'}" + "".join(
            f", {'dynamic' if one.dynamic is True else 'static'} {side} in {one}"
            for side, one in sides.items()
            if one
        )

    def our_format(self, k: int) -> str | None:
        """One that holds its weights exactly, for a layer of `k` inputs, and rounds as it does."""
        weights, inputs = self.weights, self.input_activations
        if not weights or not weights.symmetric or weights.is_reordered or self.output_activations:
            return None
        by_row = weights.strategy in ("channel", "tensor")
        if inputs is not None:
            is_like_ours = inputs.symmetric and (inputs.strategy, inputs.dynamic) == ("token", True)
            if not (by_row and is_like_ours and inputs.kind == weights.kind):
                return None
            return {"int8": INT8, "float8": "w8a8fp8"}.get(weights.kind)
        if weights.kind == "int4" and (by_row or weights.strategy == "group"):
            size = k if by_row else weights.group_size or k  # a larger group repeats its scale
            return next((f"int4g{one}" for one in GROUPS if size % one == k % one == 0), None)
        if (weights.kind, weights.strategy, weights.group_size) == ("float4", "tensor_group", 16):
            return "w4a16"
        by_kind = {"int8": "w8a16", "float8": "w8a8fp8" + WEIGHT_ONLY}
        return by_kind.get(weights.kind) if by_row else None


def _scheme(format: str, bits: int, type: str, group: int = 0, tokens: bool = False) -> Scheme:
    strategy = "channel" if not group else "group" if type == "int" else "tensor_group"
    weights = Arguments(num_bits=bits, type=type, strategy=strategy, group_size=group or None)
    inputs = Arguments(num_bits=bits, type=type, strategy="token", dynamic=True)
    return Scheme(weights=weights, input_activations=inputs if tokens else None, format=format)


EXPORTED = {
    "w4a16": _scheme("nvfp4-pack-quantized", 4, "float", 16),
    "w8a16": _scheme("pack-quantized", 8, "int"),
    **{f"int4g{group}": _scheme("pack-quantized", 4, "int", group) for group in GROUPS},
    "w8a8fp8": _scheme("float-quantized", 8, "float", tokens=True),
    "w8a8fp8" + WEIGHT_ONLY: _scheme("float-quantized", 8, "float"),
    INT8: _scheme("int-quantized", 8, "int", tokens=True),
}


def why_not_exported(format: Format, k: int | None = None) -> str | None:
    """Why a layer in `format`, with `k` inputs if that is given, has no exact counterpart."""
    if format.name not in EXPORTED:
        return f"it has no counterpart of {format.name}; the nearest is {_nearest(format)}"
    if k is None or k % format.k_multiple == 0:
        return None
    smaller = [f"int4g{group}" for group in GROUPS if k % group == 0]
    advice = f"use {smaller[0]}" if smaller else "exclude the layer"
    return f"it cannot pad K = {k} to the {format.k_multiple} that {format.name} needs; {advice}"


def _nearest(format: Format) -> str:
    if isinstance(format, Scaled):
        if isinstance(format.codec, Nvfp4):
            return "w4a16"
        if not format.codec.is_integer:
            return "w8a8fp8"
        return INT8 if getattr(format.codec, "bits", 8) > 5 else "int4g64"
    if isinstance(format, Codebook):
        return "w8a16" if format.bits > 5 else "int4g64"
    by_word = {"nvfp4": "w4a16", "int4": "int4g128", "fp8": "w8a8fp8", "float8": "w8a8fp8"}
    found = (name for word, name in by_word.items() if word in format.name)
    return INT8 if format.name == "int8" else next(found, "w8a16")
