"""Finding a pipeline's files, in a folder or on the Hub, or saying why they cannot be had."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import torch
from huggingface_hub import errors
from safetensors import SafetensorError, safe_open
from torch import nn

from narrowlab.bench.parameters import ParameterError
from narrowlab.results.wording import describe

INDEX = "model_index.json"
DENOISERS = ("transformer", "unet")
WAY_OUT = "give a folder that holds it, or set weights=random to measure speed and memory alone"


class Source:
    """Making one reads the small configuration files only."""

    def __init__(self, model: str, folder: Path | None) -> None:
        self.model, self.folder = model, folder
        with self._explained():
            self.index = self._config(INDEX)
            self.pipeline_class = self._class(self.index["_class_name"])
            names = [name for name in DENOISERS if self.index.get(name, [None])[0]]
            if not names:
                raise ParameterError(f"model: {model} has neither a transformer nor a unet")
            self.denoiser = names[0]

    def skeleton(self) -> nn.Module:
        """The denoiser, on the meta device."""
        with self._explained(), torch.device("meta"):
            try:
                config = self._config(f"{self.denoiser}/config.json")
            except (FileNotFoundError, errors.EntryNotFoundError):  # the oldest have no subfolders
                config = self._config("config.json")
            return self._class(self.index[self.denoiser][1]).from_config(config)

    def fetch(self) -> Path:
        """The pipeline's folder, downloaded if need be."""
        with self._explained():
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

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ParameterError:
            raise
        except Exception as error:
            raise ParameterError(f"model: {self.model} {self._trouble(error)}") from None

    def _trouble(self, error: Exception) -> str:
        if self.folder and isinstance(error, FileNotFoundError):
            missing = Path(error.filename).name
            return f"has no {missing}; give the folder that a pipeline's save_pretrained wrote"
        if self.folder:
            return f"is damaged ({describe(error)}); save or download it again"
        cause: Any = error
        while cause and not isinstance(cause, errors.HfHubHTTPError):
            cause = cause.__cause__
        if isinstance(cause, errors.GatedRepoError):
            return f"is gated; accept its terms on the Hub and run `hf auth login`, or {WAY_OUT}"
        if isinstance(cause, errors.RemoteEntryNotFoundError):
            return f"is not a diffusers pipeline, which would have a {INDEX}; name one that is"
        if isinstance(cause or error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return f"is neither a folder nor a model on the Hub; check the name, or {WAY_OUT}"
        reason = f"HTTP {cause.response.status_code}" if cause else describe(error)
        return f"cannot be downloaded ({reason}); {WAY_OUT}"


def _weights_in(file: Path) -> int:
    try:
        with safe_open(file, "pt") as opened:
            return sum(math.prod(opened.get_slice(key).get_shape()) for key in opened.keys())  # noqa: SIM118
    except SafetensorError as error:
        raise ParameterError(
            f"model: {file} is truncated, or not safetensors ({error}); save or download it again"
        ) from None
