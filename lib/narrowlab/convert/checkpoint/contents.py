"""What a checkpoint holds, whatever the layout of its file."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from narrowlab.formats.base import Format, Shape, Tensors
from narrowlab.formats.libraries import is_library_weight
from narrowlab.nn.linear import QuantLinear, QuantStack
from narrowlab.nn.owner import MatrixOwner, tied_layers
from narrowlab.nn.storage import is_sharded, storage_id
from narrowlab.nn.stored import FLOAT_LIKE


@dataclass
class Layer:
    format: Format
    shape: Shape
    dtype: torch.dtype  # of the decoded weight
    tensors: Tensors
    is_owned: bool = False  # it holds the rows of the convolution or embedding that owns it
    is_stack: bool = False  # it is one weight of stacked experts
    tied_to: str | None = None  # the earlier layer whose tensors these are


@dataclass
class Contents:
    layers: dict[str, Layer] = field(default_factory=dict)  # by module path
    plain: Tensors = field(default_factory=dict)  # every other parameter and buffer
    aliases: dict[str, str] = field(default_factory=dict)  # tied names, to their name in `plain`
    transient: set[str] = field(default_factory=set)  # buffers that a state dict leaves out


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def plain_tensors(module: nn.Module) -> Tensors:
    """The module's own parameters and buffers, less those that hold a quantized weight."""
    own = {**module._parameters, **module._buffers}
    if isinstance(module, QuantLinear):
        for name in (*module._names.values(), FLOAT_LIKE):
            own.pop(name, None)
    return {name: tensor for name, tensor in own.items() if tensor is not None}


def documented_tensors(layer: QuantLinear) -> Tensors:
    """Its stored tensors, in the dtypes of its format's layout."""
    tensors = layer.tensors
    for key, slot in (layer.format.layout(layer._shape) or {}).items():
        if tensors[key].dtype == torch.float32 and slot.dtype in (torch.bfloat16, torch.float16):
            tensors[key] = tensors[key].to(slot.dtype)  # PEFT's preparation widened it
    return tensors


def gather(model: nn.Module) -> Contents:
    """Everything in `model`, on the CPU. A module with two owners is stored under the first."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"save takes a model and then a path, got {type(model).__name__}")
    contents, seen, storages = Contents(), dict[tuple[object, ...], str](), set[int]()

    def detach(name: str, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            raise ValueError(
                f"cannot save {name}: it is offloaded or on the meta device; save before offloading"
            )
        if is_sharded(tensor):
            raise ValueError(f"cannot save {name}: it is sharded; save before sharding")
        if is_library_weight(tensor):
            raise ValueError(
                f"cannot save {name}: torchao and quanto save their own formats; "
                "use theirs, or save before quantizing or after nl.dequantize"
            )
        shared = storage_id(tensor) in storages  # safetensors refuses tensors that overlap
        storages.add(storage_id(tensor))
        return tensor.detach().to("cpu", copy=shared).contiguous()

    filters = {module.matrix for module in model.modules() if isinstance(module, MatrixOwner)}
    ties = tied_layers({n: one for n, one in model.named_modules() if isinstance(one, QuantLinear)})
    for path, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise ValueError(f"cannot save {path or 'the model'}: it has state beyond its tensors")
        if vars(module).get("merged_adapters"):  # loading would add it a second time
            raise ValueError(
                f"cannot save {path}: its adapter is merged but still there; "
                "call nl.merge_lora, or unmerge it, before saving"
            )
        if path in ties:
            first_layer = contents.layers[ties[path]]
            is_owned = module in filters
            contents.layers[path] = replace(first_layer, is_owned=is_owned, tied_to=ties[path])
        elif isinstance(module, QuantLinear):
            tensors = {key: detach(path, one) for key, one in documented_tensors(module).items()}
            shape = module.out_features, module.in_features
            kind = module in filters, isinstance(module, QuantStack)
            contents.layers[path] = Layer(module.format, shape, module.float_dtype, tensors, *kind)
        for key, tensor in plain_tensors(module).items():
            name = join(path, key)
            identity = storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
            if (first := seen.setdefault(identity, name)) == name:
                contents.plain[name] = detach(name, tensor)
            else:
                contents.aliases[name] = first
            if key in module._non_persistent_buffers_set:
                contents.transient.add(name)
    return contents
