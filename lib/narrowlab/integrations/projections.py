"""diffusers' `fuse_qkv_projections`, which would make the joined layers dense."""

import warnings
from typing import Any

import torch
from torch import nn

from narrowlab.convert.quantize import convert_layer
from narrowlab.integrations.override import override
from narrowlab.nn.decoded import dense_stand_in
from narrowlab.nn.quantized import Quantized

JOINED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
PARTS = {part for parts in JOINED.values() for part in parts}
UNFUSED = "unfused_processor"  # diffusers' older attention is fused by a change of processor
NOTICEABLE = 0.01  # an error that joining adds to the weights


def adapt(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            unfuse_for(module, name, child)
        if hasattr(type(module), "fuse_projections") or hasattr(type(module), "attn_processors"):
            wanted = any(isinstance(one, Quantized) for one in module.modules())
            override(module, wanted, fuse_projections=_fuse_one, fuse_qkv_projections=_fuse_all)


def unfuse_for(attention: Any, name: str, part: Any) -> None:
    """If `part` is an adapter on Q, K or V, which a joined layer would pass by."""
    is_adapter = name in PARTS and vars(part).get("merged_adapters") == []
    if not (is_adapter and vars(attention).get("fused_projections")):
        return
    outcome = ", so they are unfused again"
    if hasattr(attention, "unfuse_projections"):
        attention.unfuse_projections()
    elif (processor := vars(attention).get(UNFUSED)) is None:
        outcome = "; call unfuse_qkv_projections(), if you have not"
    elif attention.processor is processor:
        return
    else:
        attention.set_processor(processor)
    warnings.warn(
        f"an adapter on Q, K or V has no effect while they are fused{outcome}", stacklevel=1
    )


def _fuse_all(model: Any) -> None:
    _check(model)
    type(model).fuse_qkv_projections(model)


def _check(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in PARTS:
            base = getattr(module, "base_layer", module)
            if isinstance(base, Quantized) and (base.offloader or base.why_absent()):
                raise ValueError(f"{name} is offloaded or sharded; fuse Q, K and V before that")
            if isinstance(base, Quantized) and base is not module and not module.merged:
                raise ValueError(f"fusing would drop the adapter of {name}; merge it before fusing")


def _fuse_one(attention: Any, *args: Any, **kwargs: Any) -> None:
    """diffusers joins dense stand-ins, and each joined layer then takes the format of its parts."""
    _check(attention)
    before = dict(attention._modules)
    if not hasattr(attention, "unfuse_projections"):
        vars(attention).setdefault(UNFUSED, attention.processor)
    bases = {name: getattr(one, "base_layer", one) for name, one in before.items() if name in PARTS}
    quantized = {name: one for name, one in bases.items() if isinstance(one, Quantized)}
    attention._modules.update({name: dense_stand_in(one) for name, one in quantized.items()})
    try:
        type(attention).fuse_projections(attention, *args, **kwargs)
    finally:
        attention._modules.update({name: before[name] for name in quantized})
    for name, names in JOINED.items():
        parts = [quantized[part] for part in names if part in quantized]
        if (joined := attention._modules.get(name)) is before.get(name) or not parts:
            continue
        if len(parts) < len(names) or len({part.format.name for part in parts}) > 1:
            warnings.warn(f"{name} is dense, since its parts differ in format", stacklevel=1)
        else:
            _join(joined, parts)


@torch.no_grad()
def _join(joined: Any, parts: list[Quantized]) -> None:
    format, wanted = parts[0].format, torch.cat([part.decode(torch.float32) for part in parts])
    convert_layer(joined, format)
    joined.replace(joined.encode(wanted))  # which no 16-bit copy has rounded
    if (
        error := float((joined.decode(torch.float32) - wanted).norm() / wanted.norm())
    ) > NOTICEABLE:
        warnings.warn(
            f"joining Q, K and V in {format.name} moved their weights by {error:.0%}; "
            "call fuse_qkv_projections() before nl.quantize to avoid that",
            stacklevel=1,
        )
