"""How the rows of the model study hold figures for each layer: a series under the layer's name."""

import json
from typing import NamedTuple

from narrowlab.results.schema import Labels, Result

RECIPE = "recipe "  # starts the name of a recipe's contender; its budget follows, in one of:
BITS = "bits"
BYTES = {
    "bytes": 1,
    "kB": 10**3,
    "MB": 10**6,
    "GB": 10**9,
    "KiB": 2**10,
    "MiB": 2**20,
    "GiB": 2**30,
}
MICROSECONDS = {"us": 1, "ms": 10**3, "s": 10**6}

SENSITIVITY: Labels = {"pass": "sensitivity"}  # `Traffic` for the baseline, `Effect` for a format
QUALITY: Labels = {"pass": "quality"}  # on the held-out inputs, with the nearest codes
CALIBRATED: Labels = {"pass": "calibrated"}  # the same, with calibrated ones
PACE: Labels = {"pass": "pace"}  # the baseline's row holds, by contender, the µs of each layer
ASSIGNMENT: Labels = {"pass": "assignment"}  # a recipe's formats, as indices into `formats`
WHOLE_MODEL = "whole model"  # the pass that times it


class Traffic(NamedTuple):
    """A dense layer as the first call that reached it saw it."""

    m: float
    k: float
    n: float
    bytes: float


class Effect(NamedTuple):
    """Of converting one layer alone."""

    rel_error: float  # of the layer's output
    damage: float  # to the model's output: KL in nats a token, or else squared relative error
    bytes: float


def layer_pass(k: float, n: float) -> str:
    return f"layer {k:.0f}→{n:.0f}"


def recipe_file(contender: str) -> str:
    return contender.replace(" ", "-") + ".json"


def recipes(result: Result) -> dict[str, dict[str, str]]:
    """By contender, the format of each layer that it converts."""
    names = result.parameters["formats"]
    return {
        row.contender: {layer: names[int(at)] for layer, (at,) in row.series.items()}
        for row in result.select(mode=ASSIGNMENT)
    }


def recipe_text(result: Result, contender: str) -> str:
    """Its file, as `nl.quantize` reads it."""
    notes = {"model": result.parameters["model"], "budget": contender.removeprefix(RECIPE)}
    fields = {"version": 1, **notes, "layers": recipes(result)[contender]}
    return json.dumps(fields, indent=2, ensure_ascii=False) + "\n"
