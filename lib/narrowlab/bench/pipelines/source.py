"""Finding a pipeline's files, in a folder or on the Hub, or saying why they cannot be had."""

import json
import math
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import torch
from huggingface_hub import errors
from safetensors import SafetensorError, safe_open
from torch import nn

from narrowlab.bench.models.skeleton import PIPELINE_INDEX, explained
from narrowlab.bench.parameters import ParameterError

DENOISERS = ("transformer", "unet")
WAY_OUT = "; give a folder that holds it, or set weights=random for speed and memory alone"


class Source:
    """Making one reads the small configuration files only."""

    def __init__(self, model: str, folder: Path | None) -> None:
        self.model, self.folder = model, folder
        with explained(self.model, WAY_OUT):
            self.index = self._config(PIPELINE_INDEX)
            self.pipeline_class = self._class(self.index["_class_name"])
            names = [name for name in DENOISERS if self.index.get(name, [None])[0]]
            if not names:
                raise ParameterError(f"model: {model} has neither a transformer nor a unet")
            self.denoiser = names[0]

    def skeleton(self) -> nn.Module:
        """The denoiser, on the meta device."""
        with explained(self.model, WAY_OUT), torch.device("meta"):
            try:
                config = self._config(f"{self.denoiser}/config.json")
            except (FileNotFoundError, errors.EntryNotFoundError):  # the oldest have no subfolders
                config = self._config("config.json")
            return self._class(self.index[self.denoiser][1]).from_config(config)

    def fetch(self) -> Path:
        """The pipeline's folder, downloaded if need be."""
        with explained(self.model, WAY_OUT):
            self.folder = self.folder or Path(diffusers.DiffusionPipeline.download(self.model))
        return self.folder

    def other_weights(self) -> int:
        """How many weights lie outside the denoiser. Raises if any file is missing or cut short."""
        folder, total = self.fetch(), 0
        for name in self.index:
            is_flat = name == self.denoiser and not (folder / name).is_dir()
            part = folder if is_flat else folder / name
            if not (part / "config.json").is_file():  # a scheduler, a tokenizer or a setting
                continue
            if not (files := [*part.glob("*.safetensors"), *part.glob("*.bin")]):
                raise ParameterError(f"model: {self.model} has no weights for its {name}")
            # A second suffix marks a variant, such as .fp16.safetensors, which is not loaded.
            counts = [_weights_in(file) for file in files if file.suffixes == [".safetensors"]]
            total += 0 if name == self.denoiser else sum(counts)
        return total

    def _config(self, name: str) -> dict[str, Any]:
        path = (
            self.folder / name if self.folder else huggingface_hub.hf_hub_download(self.model, name)
        )
        return json.loads(Path(path).read_bytes())

    def _class(self, name: Any) -> Any:
        if not hasattr(diffusers, str(name)):
            version = diffusers.__version__
            raise ParameterError(
                f"model: {self.model} needs {name}, which diffusers {version} lacks"
            )
        return getattr(diffusers, name)


def _weights_in(file: Path) -> int:
    try:
        with safe_open(file, "pt") as opened:
            return sum(math.prod(opened.get_slice(key).get_shape()) for key in opened.keys())  # noqa: SIM118
    except SafetensorError as error:
        raise ParameterError(
            f"model: {file} is truncated, or not safetensors ({error}); save or download it again"
        ) from None
