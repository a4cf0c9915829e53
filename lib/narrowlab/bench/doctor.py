"""What works on this device, found by running it."""

from collections.abc import Iterator

import torch

from narrowlab.bench import layers
from narrowlab.bench.environment import environment
from narrowlab.bench.runner import Skipped, Wrong
from narrowlab.formats.libraries import Library
from narrowlab.formats.registry import BF16, BY_NAME
from narrowlab.ops.survey import survey
from narrowlab.results.wording import describe

Line = tuple[str, str]


def examine(device: torch.device, build: bool) -> Iterator[tuple[str, Iterator[Line]]]:
    """Headings, each with its lines, which are computed as they are read."""
    facts = environment(device)
    yield "Device", iter([(str(device), facts["device"])])
    yield "Versions", iter(facts["versions"].items())
    yield "Features", iter(facts["features"].items())
    yield "Kernels", survey(device)
    yield "Formats", _formats(device, build)


def _formats(device: torch.device, build: bool) -> Iterator[Line]:
    weight, x = (part.to(device, torch.bfloat16) for part in layers.gaussian_case(128, 256, 256, 0))
    dense = layers.frozen_linear(weight)
    for name, format in BY_NAME.items():
        if format is BF16:
            continue
        if isinstance(format, Library) and format.builds_on(device) and not build:
            yield name, "not tried: it first compiles an extension; pass --build"
            continue
        try:
            checked = layers.LayerCheck(dense, layers.converted(dense, format), format).inference(x)
        except (Skipped, Wrong) as error:
            yield name, f"no: {error}"
        except Exception as error:
            yield name, f"no: {describe(error)}"
        else:
            yield name, f"works{', emulated' * checked.emulated} ({checked.impl})"
