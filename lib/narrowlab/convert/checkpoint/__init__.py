"""Saving and loading quantized models as safetensors. docs/checkpoints.md has the layouts."""

import os
from collections.abc import Iterable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from narrowlab.convert.checkpoint import checksums, native
from narrowlab.convert.checkpoint.compiled import WRAPPED, uncompiled
from narrowlab.convert.checkpoint.contents import Contents, gather
from narrowlab.convert.checkpoint.files import read_file
from narrowlab.convert.checkpoint.restore import Restoration
from narrowlab.convert.quantize import adapt
from narrowlab.formats.base import Format
from narrowlab.formats.registry import resolve
from narrowlab.nn.linear import QuantStack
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
FOLDER_LAYOUT = "compressed-tensors"
FOLDER_WRITER = "narrowlab.integrations.compressed.write:write"
FOLDER_READER = "narrowlab.integrations.compressed.read:read"


def save(model: nn.Module, path: str | os.PathLike[str], layout: str = "narrowlab") -> None:
    """Write all of `model` to one file, atomically. `layout="comfy"` writes it for ComfyUI.

    With `layout="compressed-tensors"`, `path` is a folder, which vLLM and SGLang serve.
    """
    if layout not in (layouts := [*WRITERS, FOLDER_LAYOUT]):
        raise ValueError(f"there is no layout {layout!r}; {suggest(layout, layouts)}")
    with uncompiled(model) as plain:
        if layout == FOLDER_LAYOUT:
            _refuse_experts(plain)
            resolve_name(FOLDER_WRITER)(plain, Path(path).expanduser())
            return
        tensors, metadata = resolve_name(WRITERS[layout])(gather(plain), plain)
    with replacing(Path(path).expanduser()) as scratch:
        try:
            save_file(
                tensors, scratch, {"format": "pt", **metadata, **checksums.as_metadata(tensors)}
            )
        except SafetensorError as error:  # which is how it tells of a full disk
            raise OSError(str(error)) from None


def _refuse_experts(model: object) -> None:
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    if stacks := [name for name, module in modules if isinstance(module, QuantStack)]:
        raise ValueError(
            f"the {FOLDER_LAYOUT} layout cannot hold quantized experts, such as {stacks[0]}; "
            'use the default layout or save_pretrained, or quantize with exclude="experts"'
        )


def load(skeleton: Model, path: str | os.PathLike[str], formats: Iterable[Any] = ()) -> Model:
    """Fill `skeleton` from what `save`, ComfyUI or llm-compressor wrote, and return it.

    Tensors go where the skeleton's are; from the meta device, to the CPU. `formats` are the format
    objects of your own that the file uses. If anything does not fit, nothing is changed.
    """
    file = Path(path).expanduser()
    custom = {format.name: format for format in map(resolve, formats)}
    with uncompiled(skeleton) as plain:
        try:
            restoration = Restoration(plain, _read(file, plain, custom))
        except ValueError as error:
            raise ValueError(f"cannot load {file}: {error}") from None
        restoration.commit()
        adapt(plain)
    return skeleton


def _read(path: Path, skeleton: nn.Module, custom: dict[str, Format]) -> Contents:
    if path.is_dir():
        return resolve_name(FOLDER_READER)(path, skeleton)
    tensors, metadata = read_file(path)
    if native.HEADER_KEY in metadata:
        # The first release kept the wrappers of compiled blocks in its names.
        tensors = {name.replace(f".{WRAPPED}", ""): one for name, one in tensors.items()}
        header = metadata[native.HEADER_KEY].replace(f".{WRAPPED}", "")
        return native.read(tensors, {native.HEADER_KEY: header}, custom)
    return resolve_name(FOREIGN_READER)(tensors, metadata, skeleton)
