"""One format for each layer, with the least damage that fits: a multiple-choice knapsack.

Under a time budget, an effect's `bytes` hold its nanoseconds.
"""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from narrowlab.results.layerwise import Effect

Choice = TypeVar("Choice")

GAP = 1e-4  # from the optimum; the damages themselves are far less certain


def least_bytes(options: Mapping[str, Mapping[Choice, Effect]]) -> int:
    return int(sum(min(effect.bytes for effect in layer.values()) for layer in options.values()))


def together(layers: list[Mapping[Choice, Effect]]) -> dict[Choice, Effect]:
    """The options of layers that must all take the same one."""
    common = (choice for choice in layers[0] if all(choice in layer for layer in layers))
    effects = {choice: [layer[choice] for layer in layers] for choice in common}
    return {choice: Effect(*map(sum, zip(*each, strict=True))) for choice, each in effects.items()}


def solve(options: Mapping[str, Mapping[Choice, Effect]], allowance: int) -> dict[str, Choice]:
    """`options` are by layer, and `allowance` is at least their `least_bytes`."""
    pairs = [(layer, choice) for layer in options for choice in options[layer]]
    _, damages, sizes = np.array([options[layer][choice] for layer, choice in pairs]).T
    owners = np.repeat(np.arange(len(options)), [len(layer) for layer in options.values()])
    one_each = sparse.coo_array((np.ones(len(pairs)), (owners, np.arange(len(pairs)))))
    # The solver's tolerances are absolute, and damages can be as small as 1e-12.
    typical = np.median(damages[damages > 0]) if damages.any() else 1.0
    limit = allowance
    while True:
        solution = milp(
            1e3 * damages / typical,
            integrality=1,
            bounds=Bounds(0, 1),
            constraints=[LinearConstraint(one_each, 1, 1), LinearConstraint(sizes, ub=limit)],
            options={"mip_rel_gap": GAP},
        )
        if not solution.success:
            raise RuntimeError(f"the solver found no recipe: {solution.message}")
        chosen = np.flatnonzero(solution.x > 0.5)
        if (excess := int(sizes[chosen].sum()) - allowance) <= 0:
            return dict(pairs[index] for index in chosen)
        limit -= excess  # it takes 0.999999 for 1, which on a large layer is some bytes
