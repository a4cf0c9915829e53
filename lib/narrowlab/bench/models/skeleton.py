"""A named model's layers without its weights, from its configuration alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from narrowlab.bench.extras import require
from narrowlab.bench.parameters.common import ParameterError
from narrowlab.nn.dense import is_linear, shape_of
from narrowlab.results.wording import describe

PIPELINE_INDEX = "model_index.json"


def folder_of(model: str) -> Path | None:
    """Where a named model is, unless it is on the Hub."""
    path = Path(model).expanduser()
    return path.resolve() if path.is_dir() else None


def name_of(model: Any) -> str | None:
    """As a result stores it: a folder by its own name, since reports travel."""
    if not isinstance(model, str | os.PathLike):
        return None if model is None else type(model).__name__
    return folder.name if (folder := folder_of(str(model))) else str(model)


def skeleton_of(model: str, dtype: torch.dtype = torch.float32) -> nn.Module:
    """A transformers model or a pipeline's denoiser, on the meta device."""
    require("model")
    import transformers

    folder = folder_of(model)
    with explained(model):
        if is_pipeline(model):
            require("images")
            from narrowlab.bench.pipelines.source import Source

            return nn.Module.to(Source(model, folder).skeleton(), dtype)
        if folder and not (folder / "config.json").is_file():
            raise ParameterError(
                f"model: {model} has neither config.json nor {PIPELINE_INDEX}; "
                "give the folder that save_pretrained wrote"
            )
        config = transformers.AutoConfig.from_pretrained(str(folder or model))
        kind = model_class(config)
        with torch.device("meta"):
            return (getattr(kind, "from_config", None) or kind._from_config)(config, dtype=dtype)


def model_class(config: Any) -> Any:
    import transformers

    name = (config.architectures or ["AutoModel"])[0]
    if not hasattr(transformers, name):
        raise ParameterError(f"model: it needs {name}, which this transformers lacks")
    return getattr(transformers, name)


def linear_shapes(model: nn.Module) -> list[tuple[int, int]]:
    """Each distinct K×N. A head that is tied to the embedding stays dense, and is left out."""
    tables = {id(one.weight) for one in model.modules() if isinstance(one, nn.Embedding)}
    linears = [one for one in model.modules() if is_linear(one)]
    linears = [one for one in linears if id(one._parameters.get("weight")) not in tables]
    if not linears:
        raise ParameterError("model: it has no linear layer")
    return list(dict.fromkeys((k, n) for n, k in map(shape_of, linears)))


def is_pipeline(model: str) -> bool:
    from huggingface_hub import errors, hf_hub_download

    if folder := folder_of(model):
        return (folder / PIPELINE_INDEX).is_file()
    try:
        return bool(hf_hub_download(model, PIPELINE_INDEX))
    except errors.EntryNotFoundError:
        return False


@contextmanager
def explained(model: str, way_out: str = "") -> Iterator[None]:
    """Turns whatever keeps a model from being read into a message that says what to do."""
    try:
        yield
    except ParameterError:
        raise
    except Exception as error:
        raise ParameterError(f"model: {model} {_trouble(model, error, way_out)}") from None


def _trouble(model: str, error: Exception, way_out: str) -> str:
    from huggingface_hub import errors

    if folder_of(model) and isinstance(error, FileNotFoundError) and error.filename:
        return f"has no {Path(error.filename).name}; give the folder that save_pretrained wrote"
    if folder_of(model):
        return f"is damaged ({describe(error)}); save or download it again"
    cause: Any = error
    while cause and not isinstance(cause, errors.HfHubHTTPError):
        cause = cause.__cause__
    if isinstance(cause, errors.GatedRepoError):
        return f"is gated; accept its terms on the Hub and run `hf auth login`{way_out}"
    if isinstance(cause, errors.RemoteEntryNotFoundError) and way_out:
        return f"is not a diffusers pipeline, which would have a {PIPELINE_INDEX}; name one that is"
    if isinstance(cause or error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"is neither a folder nor a model on the Hub; check the name{way_out}"
    reason = f"HTTP {cause.response.status_code}" if cause else describe(error)
    return f"cannot be downloaded ({reason}){way_out}"
