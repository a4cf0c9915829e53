"""PEFT's adapters on quantized layers: merging, unmerging, and the copies that it trains."""

import sys
import warnings
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from narrowlab.formats.base import Tensors
from narrowlab.formats.libraries import is_library_weight
from narrowlab.integrations import projections
from narrowlab.integrations.override import override
from narrowlab.nn.decoded import dense_stand_in, make_dense
from narrowlab.nn.dense import is_conv1d, weight_of
from narrowlab.nn.library import LibraryLinear
from narrowlab.nn.owner import matrix_of
from narrowlab.nn.quantized import Quantized, Rounding, is_finite
from narrowlab.results.wording import few

TOLERATED_ERROR = 0.2  # of a merge, against the size of its update
TRAINED = "holds_trained_copies"  # an attribute, which marks PEFT's `modules_to_save`
UNMERGED = "unmerged_tensors"  # an attribute of a merged adapter
_merges: ContextVar[list[tuple[str, Rounding]] | None] = ContextVar("merges", default=None)


def merge_lora(model: nn.Module) -> nn.Module:
    """Add each active adapter to its base weight, quantize that again, and remove the adapter.

    Works in place. Returns the model without its `PeftModel` wrapper, ready for `save`. A warning
    says how much of the update was kept, if rounding took much of it.
    """
    peft = sys.modules.get("peft")  # a model with adapters has imported it
    modules = dict(model.named_modules(remove_duplicate=False))
    adapted = {
        name: module
        for name, module in modules.items()
        if peft and name and isinstance(module, peft.tuners.lora.LoraLayer)
    }
    if peft is None or not adapted:
        raise ValueError("the model has no LoRA adapter to merge")
    for name, layer in adapted.items():
        _check(name, layer)
    adapt(model)
    projections.adapt(model)
    merges: list[tuple[str, Rounding]] = []
    token = _merges.set(merges)
    try:
        if isinstance(model, peft.PeftModel | peft.LoraModel):
            model = model.merge_and_unload()
        else:
            _merge_injected(model, modules, adapted)
    finally:
        _merges.reset(token)
    _warn_of_loss(merges)
    return model


def _check(name: str, layer: Any) -> None:
    active = [] if layer.disable_adapters else layer.active_adapters
    if idle := sorted(set(layer.r) - set(active)):
        raise ValueError(
            f"{name} has the inactive adapter {idle[0]!r}, which merging would discard; "
            "activate or delete it first"
        )
    matrix = matrix_of(layer.get_base_layer())
    is_absent = matrix is not None and (matrix.offloader or matrix.why_absent())
    if is_absent or any(one.is_meta for one in layer.parameters()):
        raise ValueError(f"{name} is offloaded or sharded; merge before offloading or sharding")
    if getattr(layer.get_base_layer(), "groups", 1) > 1:
        raise ValueError(f"PEFT cannot merge into {name}, a convolution with groups")
    own = (one for key in layer.adapter_layer_names for one in getattr(layer, key).parameters())
    if not all(map(is_finite, own)):
        raise ValueError(f"the adapter of {name} holds NaN or infinity; nothing was merged")


def _merge_injected(model: nn.Module, modules: dict[str, Any], adapted: dict[str, Any]) -> None:
    for name, layer in adapted.items():
        if not layer.merged:
            layer.merge()
        model.set_submodule(name, layer.get_base_layer())
    for name, module in modules.items():
        if _is(module, "utils.ModulesToSaveWrapper"):
            model.set_submodule(name, module.unload_and_optionally_merge_module(True, False, None))
        if vars(module).pop("peft_config", None):
            vars(module).pop("_hf_peft_config_loaded", None)  # or it would save adapters alone


def adapt(model: nn.Module) -> None:
    """Bring the adapters in `model` into line with layers that were just converted."""
    for module in model.modules():
        if _is(module, "utils.ModulesToSaveWrapper"):
            vars(module.get_submodule("modules_to_save"))[TRAINED] = True
        elif _is(module, "tuners.tuners_utils.BaseTunerLayer"):
            base = module.get_submodule("base_layer")
            if "merge" in vars(module):
                _make_ordinary(module)
            needed = matrix_of(base) is not None or UNMERGED in vars(module)
            override(module, needed, merge=_merge, unmerge=_unmerge)
            if is_conv1d(base) or "dense_class" in vars(base):  # which is (N, K), unlike Conv1D
                for part in module.modules():
                    if hasattr(part, "fan_in_fan_out"):
                        vars(part)["fan_in_fan_out"] = is_conv1d(base)


def _on_registration(owner: nn.Module, name: str, module: nn.Module | None) -> None:
    """PEFT has no plug-in for base layers, but torch says when a module is put into another."""
    if module is None or torch.compiler.is_compiling():  # slicing a ModuleList comes here too
        return
    if TRAINED in vars(owner):
        make_dense(module)
    elif name == "modules_to_save" and _is(owner, "utils.ModulesToSaveWrapper"):
        vars(module)[TRAINED] = True
    elif name == "base_layer" and (matrix := matrix_of(module)) is not None:
        if matrix.offloader and isinstance(matrix, LibraryLinear):  # PEFT would offload it for good
            raise ValueError(f"add adapters to a {matrix.format.name} model before offloading it")
        if _is(owner, "tuners.tuners_utils.BaseTunerLayer"):
            override(owner, True, merge=_merge, unmerge=_unmerge)
    elif matrix_of(vars(module).get("_modules", {}).get("base_layer")) is not None:
        projections.unfuse_for(owner, name, module)


def _is(module: nn.Module, kind: str) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(module, attrgetter(kind)(peft))


def _merge(adapter: Any, *args: Any, **kwargs: Any) -> None:
    """PEFT's own merge, on the weight in fp32. The tensors from before wait on the CPU."""
    if (matrix := matrix_of(adapter.base_layer)) is None:
        return type(adapter).merge(adapter, *args, **kwargs)
    _expect_present(matrix)
    before, was_merged = _on_the_cpu(matrix.tensors), list(adapter.merged_adapters)
    weight = _on_a_stand_in(adapter, "merge", *args, **kwargs)
    try:
        rounding = matrix.rewrite(weight)
    except Exception:
        adapter.merged_adapters[:] = was_merged
        raise
    if was_merged:
        before = vars(adapter).get(UNMERGED, (None,))[0]
    if adapter.merged:
        vars(adapter)[UNMERGED] = before, _fingerprint(matrix)
    if (merges := _merges.get()) is None:
        _warn_of_loss([(matrix.format.name, rounding)])
    else:
        merges.append((matrix.format.name, rounding))
    return None


def _unmerge(adapter: Any) -> None:
    matrix, was_merged = matrix_of(adapter.base_layer), adapter.merged
    if matrix is not None:
        _expect_present(matrix)
    before, merged = vars(adapter).pop(UNMERGED, (None, None))
    if matrix is None or not was_merged:
        type(adapter).unmerge(adapter)
    else:
        weight = _on_a_stand_in(adapter, "unmerge")
        if before and torch.allclose(_fingerprint(matrix), merged, rtol=2**-7, atol=0):
            return matrix.replace(before)
        matrix.rewrite(weight)
    if was_merged:
        warnings.warn(
            "unmerging does not restore the base exactly, since its weights were converted or "
            "changed after the merge; load them again for that",
            stacklevel=1,
        )
    return None


def _expect_present(matrix: Quantized) -> None:
    if reason := matrix.why_absent():
        raise RuntimeError(f"this layer is {reason}; merge before offloading or sharding")


def _on_the_cpu(tensors: Tensors) -> Tensors:
    """Our tensors are written in place, and a library's are replaced."""
    return {
        key: one.detach().to("cpu") if is_library_weight(one) else one.detach().to("cpu", copy=True)
        for key, one in tensors.items()
    }


def _fingerprint(matrix: Quantized) -> Tensor:
    return matrix.decode(torch.float32).abs_().sum(1).cpu()


def _on_a_stand_in(adapter: Any, method: str, *args: Any, **kwargs: Any) -> Tensor:
    """The (N, K) weight that one of PEFT's methods leaves in a dense copy of the base layer."""
    _make_ordinary(adapter)
    base = adapter.base_layer
    adapter._modules["base_layer"] = stand_in = dense_stand_in(base, torch.float32)
    try:
        getattr(type(adapter), method)(adapter, *args, **kwargs)
    finally:
        adapter._modules["base_layer"] = base
    return weight_of(stand_in)


def _make_ordinary(adapter: nn.Module) -> None:
    """PEFT's layer for torchao merges only into models that transformers has quantized."""
    if _is(adapter, "tuners.lora.torchao.TorchaoLoraLinear"):
        adapter.__class__ = type(adapter).__bases__[0]


def _warn_of_loss(merges: list[tuple[str, Rounding]]) -> None:
    total = Rounding(*map(sum, zip(*(rounding for _, rounding in merges), strict=True)))
    if total.error > TOLERATED_ERROR:
        warnings.warn(
            f"merging into {few(sorted({name for name, _ in merges}))} kept "
            f"{max(total.kept, 0):.0%} of the adapter's update, and rounding left an error of "
            f"{total.error:.0%} of its size; leave it unmerged, or call nl.dequantize(model) "
            "first for a lossless merge",
            stacklevel=3,
        )


register_module_module_registration_hook(_on_registration)
