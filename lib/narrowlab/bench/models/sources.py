"""Where a model comes from: a cell, a folder or the Hub. Each gives its skeleton and its task."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from narrowlab.bench.models.parameters import Parameters
from narrowlab.bench.models.skeleton import explained, is_pipeline, skeleton_of
from narrowlab.bench.models.task import Parts, Task
from narrowlab.bench.parameters import ParameterError
from narrowlab.convert.calibration.batches import Call

MOST_CALLS = 16  # that each part of a batch is cut into


class Source(NamedTuple):
    skeleton: nn.Module  # has the layers' names, shapes and dtypes
    load: Callable[[], Task]  # in the worker
    fetch: Callable[[], object] = lambda: None  # the weights, once all else is known to be right


def find(parameters: Parameters) -> Source:
    if parameters.module is not None:
        return _from_cell(parameters.module, parameters)
    skeleton = skeleton_of(parameters.model, parameters.torch_dtype)
    with explained(parameters.model):
        if is_pipeline(parameters.model):
            from narrowlab.bench.models import diffusion

            setup = diffusion.prepare(parameters)
            return Source(skeleton, partial(diffusion.Denoising, setup, parameters.calibrate))
        return _from_transformers(skeleton, parameters)


def _from_cell(module: nn.Module, parameters: Parameters) -> Source:
    batch = tree_map_only(Tensor, Tensor.detach, Call(*parameters.batch))
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim]
    if (size := len(tensors[0]) if tensors else 0) < 2:
        raise ParameterError(
            f"inputs: half of the batch is held out, so it needs two items or more, not {size}"
        )
    if any(one.is_meta for one in module.parameters()):
        raise ParameterError("model: it has no weights, being offloaded or on the meta device")

    def part(rows: Tensor) -> Call:
        return tree_map_only(
            Tensor, lambda one: one[rows] if one.shape[:1] == (size,) else one, batch
        )

    first, held_out = torch.arange(size).chunk(2)
    choosing, *rest = first.chunk(1 + parameters.calibrate)
    cuts = (
        choosing.chunk(MOST_CALLS),
        held_out.chunk(MOST_CALLS),
        rest and rest[0].chunk(MOST_CALLS),
    )
    chosen, judged, calibrating = (list(map(part, cut)) for cut in cuts)
    load = partial(_placed, module, parameters, Parts(chosen, judged, calibrating, len(cuts[0][0])))
    return Source(_moved(module, torch.device("meta"), parameters.torch_dtype), load)


def _placed(module: nn.Module, parameters: Parameters, parts: Parts) -> Task:
    if _needs_cast(module, dtype := parameters.torch_dtype):
        parts = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, parts)
    return Task(_moved(module, parameters.torch_device, dtype), *parts)


def _needs_cast(module: nn.Module, dtype: torch.dtype) -> bool:
    return all(one.dtype != dtype for one in module.parameters())


def _moved(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A copy, tied as the original is. `Module.to` would move the user's own parameters."""
    cast = _needs_cast(module, dtype)

    def moved(one: Tensor) -> Tensor:
        copy = one.detach().to(device, dtype if cast and one.is_floating_point() else one.dtype)
        return nn.Parameter(copy, requires_grad=False) if isinstance(one, nn.Parameter) else copy

    return deepcopy(
        module, {id(one): moved(one) for one in (*module.parameters(), *module.buffers())}
    )


def _from_transformers(skeleton: Any, parameters: Parameters) -> Source:
    from transformers import AutoTokenizer

    from narrowlab.bench.models import language

    if (reads := skeleton.main_input_name) != "input_ids":
        raise ParameterError(
            f"model: {type(skeleton).__name__} reads {reads}, not text; load it in a cell, and "
            "give the module as model and a batch as inputs"
        )
    name = str(parameters.folder or parameters.model)
    parts = language.windows(AutoTokenizer.from_pretrained(name), skeleton.config, parameters)

    def fetch() -> None:
        with explained(parameters.model):
            language.read(name, "auto")  # maps the files, and so proves them whole

    return Source(skeleton, partial(language.load, name, parameters, *parts), fetch)
