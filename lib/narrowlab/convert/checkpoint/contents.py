"""What a checkpoint holds, whatever the layout of its file."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from narrowlab.formats.base import Format, Shape, Tensors
from narrowlab.formats.libraries import is_library_weight
from narrowlab.nn.convolution import QuantConv2d
from narrowlab.nn.linear import QuantLinear
from narrowlab.nn.storage import is_sharded, storage_id
from narrowlab.nn.stored import FLOAT_LIKE


@dataclass
class Layer:
    format: Format
    shape: Shape
    dtype: torch.dtype  # of the decoded weight
    tensors: Tensors
    is_convolution: bool = False  # it holds the filters of the Conv2d that owns it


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

    filters = {module.matrix for module in model.modules() if isinstance(module, QuantConv2d)}
    for path, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise ValueError(f"cannot save {path or 'the model'}: it has state beyond its tensors")
        if vars(module).get("merged_adapters"):  # loading would add it a second time
            raise ValueError(
                f"cannot save {path}: its adapter is merged but still there; "
                "call nl.merge_lora, or unmerge it, before saving"
            )
        if isinstance(module, QuantLinear):
            tensors = {key: detach(path, tensor) for key, tensor in module.tensors.items()}
            shape = module.out_features, module.in_features
            for key, slot in (module.format.layout(module._shape) or {}).items():
                if (tensors[key].dtype, slot.dtype) == (torch.float32, torch.bfloat16):
                    tensors[key] = tensors[key].bfloat16()  # PEFT's preparation widened it
            contents.layers[path] = Layer(
                module.format, shape, module.float_dtype, tensors, module in filters
            )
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
