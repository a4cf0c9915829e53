"""Saving and loading quantized models as safetensors. docs/checkpoints.md has the layouts."""

import os
from collections.abc import Iterable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from narrowlab.convert.checkpoint import native
from narrowlab.convert.checkpoint.contents import gather
from narrowlab.convert.checkpoint.restore import Restoration
from narrowlab.convert.quantize import adapt
from narrowlab.formats.registry import resolve
from narrowlab.results.atomic import replacing
from narrowlab.results.wording import suggest

__all__ = ["load", "save"]

Model = TypeVar("Model", bound=nn.Module)
# Other programs' layouts are plug-ins, which stand on this layer and so are found by name.
WRITERS = {
    "narrowlab": f"{__name__}.native:write",
    "comfy": "narrowlab.integrations.comfy.write:write",
}
FOREIGN_READER = "narrowlab.integrations.comfy.read:read"


def save(model: nn.Module, path: str | os.PathLike[str], layout: str = "narrowlab") -> None:
    """Write all of `model` to one file, atomically. `layout="comfy"` writes it for ComfyUI."""
    if layout not in WRITERS:
        raise ValueError(f"there is no layout {layout!r}; {suggest(layout, WRITERS)}")
    model = getattr(model, "_orig_mod", model)  # from torch.compile
    tensors, metadata = resolve_name(WRITERS[layout])(gather(model), model)
    with replacing(Path(path).expanduser()) as scratch:
        save_file(tensors, scratch, {"format": "pt", **metadata})


def load(skeleton: Model, path: str | os.PathLike[str], formats: Iterable[Any] = ()) -> Model:
    """Fill `skeleton` from a file that `save` or ComfyUI wrote, and return it.

    Tensors go where the skeleton's are; from the meta device, to the CPU. `formats` are the format
    objects of your own that the file uses. If anything does not fit, nothing is changed.
    """
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"cannot load {file}: there is no such file")
    custom = {format.name: format for format in map(resolve, formats)}
    try:
        with safe_open(file, "pt") as opened:
            metadata, names = opened.metadata() or {}, opened.keys()
            # The copies are aligned, and outlive a change to the file that is mapped here.
            tensors = {name: opened.get_tensor(name).clone() for name in names}
        if native.HEADER_KEY in metadata:
            contents = native.read(tensors, metadata, custom)
        else:
            contents = resolve_name(FOREIGN_READER)(tensors, metadata, skeleton)
        restoration = Restoration(skeleton, contents)
    except SafetensorError as error:
        raise ValueError(f"cannot load {file}: truncated, or not safetensors ({error})") from None
    except ValueError as error:
        raise ValueError(f"cannot load {file}: {error}") from None
    restoration.commit()
    adapt(skeleton)
    return skeleton
