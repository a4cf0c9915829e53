"""How the rows of the model study hold figures for each layer: a series under the layer's name."""

from typing import NamedTuple

from narrowlab.results.schema import Labels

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

SENSITIVITY: Labels = {"pass": "sensitivity"}  # `Traffic` for the baseline, `Effect` for a format
QUALITY: Labels = {"pass": "quality"}  # on the held-out inputs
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
