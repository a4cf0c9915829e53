"""Deciding, before anything changes, what becomes of each layer."""

import math
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from narrowlab.convert.patterns import PatternIndex, Patterns, as_list, best_match
from narrowlab.convert.recipe import as_recipe
from narrowlab.formats.base import Format, Shape
from narrowlab.formats.custom import Custom
from narrowlab.formats.libraries import is_library_weight
from narrowlab.formats.registry import BF16, resolve
from narrowlab.nn.dense import is_conv1d, is_linear, shape_of, weight_name, weight_of, why_not_plain
from narrowlab.nn.embedding import owner_class
from narrowlab.nn.joinable import siblings
from narrowlab.nn.mixture import why_not_stacked
from narrowlab.nn.owner import MatrixOwner, matrix_of
from narrowlab.nn.quantized import encode
from narrowlab.nn.stacks import Stacked, dense_stacks, named_layers
from narrowlab.nn.storage import is_sharded, leaves, storage_id
from narrowlab.results.wording import few, suggest

if TYPE_CHECKING:
    import pandas

KEPT = "kept in 16 bits"
MOST_HINTS = 5  # each compares its pattern with every name


@dataclass
class Step:
    """One weight: it takes `format`, unless there is a `reason`."""

    name: str
    module: nn.Module
    shape: tuple[int, ...]
    bytes_before: int
    bytes_after: int
    format: Format | None = None
    reason: str | None = None
    expected: bool = False  # the caller asked for this skip, or can be assumed to know of it
    tied_to: nn.Module | None = None  # an earlier step's layer, whose tensors it will share

    @property
    def is_done(self) -> bool:
        """Whether it has the format already, or one of that name from a cell that was run again."""
        matrix = matrix_of(self.module)
        has_it = matrix is not None and self.format and matrix.format.name == self.format.name
        return bool(has_it) or self.reason == KEPT

    @property
    def is_joined(self) -> bool:
        """Whether a server would join it with others. `base_layer` is PEFT's name for it."""
        return len(siblings(self.name.removesuffix(".base_layer"))) > 1

    @property
    def weight_name(self) -> str:
        return weight_name(self.name, self.module)

    @property
    def label(self) -> str:
        return self.name or "the layer"


def plan(
    model: nn.Module,
    format: Any,
    include: Patterns = None,
    exclude: Patterns = None,
    min_features: int = 0,
    *,
    convolutions: bool = False,
    embeddings: bool = False,
    formats: Iterable[Any] = (),
) -> "pandas.DataFrame":
    """What `quantize` would do with the same arguments, one row a weight. Changes nothing."""
    import pandas

    planner = Planner(
        model, format, include, exclude, min_features, convolutions, formats, embeddings
    )
    columns = ["layer", "shape", "status", "format", "reason", "bytes_before", "bytes_after"]
    rows = [
        (
            step.name,
            step.shape,
            "skipped" if step.reason else "converted",
            step.format.name if step.format and not step.reason else "",
            step.reason or "",
            step.bytes_before,
            step.bytes_after,
        )
        for step in planner.steps()
    ]
    return pandas.DataFrame(rows, columns=columns)


def expect_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"expected an nn.Module, got {type(model).__name__}; "
            "for a pipeline, pass its transformer or unet"
        )


class Planner:
    home = torch.device("cpu")  # where the weights that are on the meta device will be

    def __init__(
        self,
        model: nn.Module,
        format: Any,
        include: Patterns,
        exclude: Patterns,
        min_features: int,
        convolutions: bool = False,
        formats: Iterable[Any] = (),
        embeddings: bool = False,
    ) -> None:
        expect_module(model)
        if not isinstance(min_features, int) or min_features < 0:
            raise ValueError(f"min_features must be a whole number, got {min_features!r}")
        self.by_name: dict[str, Format] = {}
        self.by_pattern: dict[str, Format] = {}
        if recipe := as_recipe(format):
            modules = named_layers(model)
            layers = {name: one for name, one in modules if is_linear(one) or owner_class(one)}
            self.by_name = recipe.formats_for(layers, formats)
        else:
            given = format if isinstance(format, Mapping) else {"*": format}
            self.by_pattern = {key: resolve(given[key]) for key in as_list(given, "a recipe")}
        self.patterns = PatternIndex(self.by_pattern)
        self.include = PatternIndex(["*"] if include is None else as_list(include, "include"))
        self.exclude = PatternIndex(as_list(exclude, "exclude"))
        self.min_features, self.convolutions = min_features, convolutions
        self.embeddings = embeddings
        self.names: dict[nn.Module, list[str]] = defaultdict(list)
        for name, module in named_layers(model):
            self.names[module].append(name)
        self.owners: dict[int, list[nn.Module]] = defaultdict(list)
        for module in self.names:
            for _, parameter in _parameters(module):
                self.owners[_identity(parameter)].append(module)
        self.filters = {one.matrix for one in self.names if isinstance(one, MatrixOwner)}
        self.adapters = {
            part
            for module in self.names
            for name in getattr(type(module), "adapter_layer_names", ())  # PEFT's
            for part in getattr(getattr(module, name, None), "modules", tuple)()
        }
        self.routers = set(_routers(self.names))
        self._sizes: dict[tuple[Any, ...], int] = {}

    def steps(self) -> list[Step]:
        self._warn_of_idle_patterns()
        steps: list[Step] = []
        for module in self.names:
            if self._is_considered(module):
                steps += [] if module in self.filters else [self._step(module)]
            else:
                steps += self._other_weights(module)
        self._settle_ties({step.module: step for step in steps})
        return steps

    def convertible(self) -> list[Step]:
        """The wanted layers that some format could take. The planner's own must be `BF16`."""
        wanted = [step for step in self.steps() if step.reason in (None, KEPT)]
        return [step for step in wanted if not self._why_impossible(step.module, BF16)]

    def _is_considered(self, module: nn.Module) -> bool:
        if owner_class(module) is None:
            return is_linear(module)
        is_asked_for = self.convolutions if isinstance(module, nn.Conv2d) else self.embeddings
        return is_asked_for or any(name in self.by_name for name in self.names[module])

    def _sharers(self, layer: nn.Module) -> list[nn.Module]:
        return self.owners[_identity(layer.get_parameter("weight"))]

    def _settle_ties(self, steps: dict[nn.Module, Step]) -> None:
        """The layers that share an embedding's weight take one format together, or none."""
        wanted = {layer: step for layer, step in steps.items() if step.format and not step.reason}
        for layer, step in wanted.items():
            sharers = self._sharers(layer)
            for other in sharers:
                theirs = wanted.get(other)
                is_alike = theirs and (theirs.format, theirs.shape) == (step.format, step.shape)
                if other is not layer and (not is_alike or is_conv1d(other) or is_conv1d(layer)):
                    name = self.names[other][0]
                    step.reason = f"its weight is tied to {name}, which does not take this format"
                    step.bytes_after = step.bytes_before
            if not step.reason and sharers[0] is not layer:
                step.tied_to, step.bytes_before, step.bytes_after = sharers[0], 0, 0

    def _step(self, layer: nn.Module) -> Step:
        names = self.names[layer]
        holder = layer.matrix if isinstance(layer, MatrixOwner) else layer
        own = [*_parameters(holder), *holder.named_buffers(recurse=False)]
        size = sum(leaf.nbytes for key, tensor in own if key != "bias" for leaf in leaves(tensor))
        lazy = isinstance(layer._parameters.get("weight"), nn.parameter.UninitializedParameter)
        shape = layer.stacked_shape if isinstance(layer, Stacked) else None
        step = Step(names[0], layer, () if lazy else shape or shape_of(holder), size, size)
        if (pattern := self.patterns.best(names)) is not None:
            step.format = self.by_pattern[pattern]
        else:
            step.format = next(filter(None, map(self.by_name.get, names)), None)
        step.reason = self._why_unwanted(step)
        step.expected = step.reason is not None
        if step.format and not step.reason:
            step.reason = self._why_impossible(layer, step.format)
        if step.format and not step.reason:
            if (after := self._size(layer, step.format)) <= size:
                step.bytes_after = after
            else:
                step.reason = f"it would grow from {size} to {after} bytes"
        return step

    def _why_unwanted(self, step: Step) -> str | None:
        layer, names = step.module, self.names[step.module]
        if (pattern := self.exclude.best(names)) is not None:
            return f"excluded by {pattern!r}"
        if self.include.best(names) is None:
            return "not included"
        if step.format is None:
            return "not in the recipe"
        if layer in self.adapters or best_match(["lora_*"], names):
            return "part of an adapter"
        if (matrix := matrix_of(layer)) is not None:
            is_alike = isinstance(step.format, Custom) and step.format.is_like(matrix.format)
            return (
                f"already {step.format.name}" if is_alike or step.format == matrix.format else None
            )
        if layer in self.routers and not self.by_name.keys() & names:
            return "it is a router"
        if 0 in step.shape:
            return "it is empty"
        if step.shape and min(step.shape[-2:]) < self.min_features:
            return f"narrower than min_features={self.min_features}"
        if step.format is BF16 and step.shape and _weight(layer).element_size() == 2:
            return KEPT
        return None

    def _why_impossible(self, layer: nn.Module, format: Format) -> str | None:
        if (matrix := matrix_of(layer)) is not None:
            which = "an earlier " * (matrix.format.name == format.name) + matrix.format.name
            return f"already quantized to {which}; nl.dequantize it first"
        if is_library_weight(own := layer._parameters.get("weight")):
            if is_sharded(own):
                return "it is sharded; quantize before sharding"
            return "already quantized by another library"
        if reason := why_not_plain(layer):
            return reason
        if isinstance(layer, Stacked):
            if any(".base_layer." in name for name in self.names[layer]):
                return "its experts have an adapter; merge that first"
            if reason := why_not_stacked(format):
                return reason
        weight = _weight(layer)
        if not weight.is_floating_point() or weight.element_size() < 2:
            return f"its weight is {weight.dtype}"
        sharers = self._sharers(layer)
        tables = [one for one in sharers if isinstance(one, nn.Embedding)]
        others = [self.names[owner][0] for owner in sharers if owner is not layer]
        if others and not any(map(self._is_considered, tables)):
            hint = "; embeddings=True converts both" if tables else ""
            return f"its weight is tied to {others[0]}{hint}"
        if layer in tables and not format.layout(format.padded(shape_of(layer))):
            return f"{format.name} cannot decode single rows"
        reason = format.why_unavailable(
            self.home if weight.is_meta else weight.device, weight.dtype
        )
        return reason or format.why_not(format.padded(shape_of(layer)))

    def _size(self, layer: nn.Module, format: Format) -> int:
        """From the format's layout, or else by converting one weight of each shape."""
        shape = shape_of(layer)
        key = (id(format), shape, _weight(layer).dtype)
        if key not in self._sizes:
            self._sizes[key] = declared_bytes(format, shape) or _converted_bytes(format, layer)
        return self._sizes[key]

    def _other_weights(self, module: nn.Module) -> Iterator[Step]:
        """Embeddings, convolutions and unknown stacks are listed, to show what stays dense."""
        names, kind = self.names[module], type(module).__name__
        for key, weight in _parameters(module):
            if weight.ndim >= 2:
                name = f"{names[0]}.{key}".lstrip(".")
                size = sum(leaf.nbytes for leaf in leaves(weight))
                experts = weight.ndim == 3 and len(weight) > 1 and "Conv" not in kind
                wanted = self.include.best([name]) and not self.exclude.best([name])
                reason = f"a {weight.ndim}-D weight of {kind}, which is not a linear layer"
                if isinstance(module, nn.Conv2d):
                    reason += "; convolutions=True converts it"
                elif isinstance(module, nn.Embedding):
                    reason += "; embeddings=True converts it"
                expected = not (experts and wanted)
                yield Step(name, module, tuple(weight.shape), size, size, None, reason, expected)

    def _warn_of_idle_patterns(self) -> None:
        names = [name for aliases in self.names.values() for name in aliases]
        indices = self.patterns, self.include, self.exclude
        idle = [pattern for index in indices for pattern in index.idle(names)]
        for pattern in idle[:MOST_HINTS]:
            parts = sorted({part for name in names for part in name.split(".") if part})
            hint = f"; {suggest(pattern, parts)}" if parts else ""
            warnings.warn(f"the pattern {pattern!r} matches no layer{hint}", stacklevel=4)
        if rest := idle[MOST_HINTS:]:
            warnings.warn(f"no layer matches {few(map(repr, rest))} either", stacklevel=4)


def _parameters(module: nn.Module) -> list[tuple[str, Tensor]]:
    """A stack counts as its stand-in's."""
    own, stacks = module.named_parameters(recurse=False), dense_stacks(module)
    return [(key, one) for key, one in own if not (nn.parameter.is_lazy(one) or key in stacks)]


def _weight(layer: nn.Module) -> Tensor:
    """For its type and device, since `weight_of` may copy."""
    return cast(Tensor, layer.weight)


def _routers(modules: Collection[nn.Module]) -> Iterator[nn.Module]:
    """The linear layers beside stacked experts that have an output for each."""
    for children in (list(module.children()) for module in modules):
        parts = (
            part for one in children for part in (*dense_stacks(one).values(), *one.children())
        )
        sizes = {part.stacked_shape[0] for part in parts if isinstance(part, Stacked)}
        yield from (one for one in children if getattr(one, "out_features", None) in sizes)


def _identity(parameter: Tensor) -> int:
    """Equal for tied weights, and not for neighbours in one flat buffer."""
    return hash((storage_id(parameter), parameter.storage_offset()))


def declared_bytes(format: Format, shape: Shape) -> int | None:
    """The size of a converted weight, where that is known without converting one."""
    if not (layout := format.layout(format.padded(shape))):
        return None
    return sum(math.prod(slot.shape) * slot.dtype.itemsize for slot in layout.values())


def _converted_bytes(format: Format, layer: nn.Module) -> int:
    if (weight := weight_of(layer)).is_meta:
        weight = torch.randn(weight.shape, generator=torch.Generator(), device="cpu").to(
            weight.dtype
        )
    return sum(leaf.nbytes for one in encode(format, weight).values() for leaf in leaves(one))
