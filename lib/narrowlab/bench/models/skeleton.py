"""A named model's layers without its weights, from its configuration alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from narrowlab.bench.extras import require
from narrowlab.bench.parameters import ParameterError
from narrowlab.nn.dense import is_linear, shape_of
from narrowlab.results.wording import describe

PIPELINE_INDEX = "model_index.json"


def folder_of(model: str) -> Path | None:
    """Where a named model is, unless it is on the Hub."""
    path = Path(model).expanduser()
    return path.resolve() if path.is_dir() else None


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
    linears = [
        one
        for one in model.modules()
        if is_linear(one) and id(one._parameters.get("weight")) not in tables
    ]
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
def explained(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except ParameterError:
        raise
    except errors.GatedRepoError:
        trouble = "is gated; accept its terms on the Hub and run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        trouble = "is neither a folder nor a model on the Hub; check the name"
    except Exception as error:
        trouble = f"cannot be {'read' if folder_of(model) else 'downloaded'} ({describe(error)})"
    else:
        return
    raise ParameterError(f"model: {model} {trouble}") from None
