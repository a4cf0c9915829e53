"""The best scalar quantizer for one coordinate of a random unit vector, and its int8 form."""

import math
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from narrowlab.numerics.integers import INT8_LIMIT

Array = NDArray[np.float64]

FEWEST_COORDINATES = 4
SETTLED = 1e-13
MOST_STEPS = 100
TAIL = 12  # standard deviations, beyond which there is no mass that fp64 could see


class Codebook(NamedTuple):
    """Ascending. A value on a boundary takes the lower centroid."""

    centroids: tuple[float, ...]
    boundaries: tuple[float, ...]
    levels: tuple[int, ...]  # int8; times `step`, they approximate the centroids
    step: float


@cache
def codebook(bits: int, k: int) -> Codebook:
    """For vectors of `k` coordinates. Every number in it is exact in fp32."""
    upper = _positive_centroids(2 ** (bits - 1), k)
    centroids = np.concatenate([-upper[::-1], upper]).astype(np.float32)
    boundaries = (centroids[:-1] + centroids[1:]) / 2
    exact = centroids.astype(np.float64)
    steps = np.linspace(0.5, 2, 3001)[:, None] * exact[-1] / INT8_LIMIT
    levels = np.rint(exact / steps).clip(-INT8_LIMIT, INT8_LIMIT)
    best = np.square(levels * steps - exact).sum(1).argmin()
    return Codebook(
        tuple(centroids.tolist()),
        tuple(boundaries.tolist()),
        tuple(map(int, levels[best])),
        float(np.float32(steps[best, 0])),
    )


def _positive_centroids(count: int, k: int) -> Array:
    """The fixed point of Lloyd's iteration, by Newton's method.

    The iteration itself would take about 100,000 steps at eight bits.
    """
    # With many levels, their density is the cube root of the data's: a Gaussian √3 times as wide.
    wide = NormalDist(0, math.sqrt(3 / (k + 6)))
    centroids = np.tanh([wide.inv_cdf(0.5 + (i + 0.5) / (2 * count)) for i in range(count)])
    for _ in range(MOST_STEPS):
        inner = (centroids[:-1] + centroids[1:]) / 2
        masses, means = _cells(inner, k)
        if np.abs(means - centroids).max() < SETTLED:
            return means
        # How the means on either side of each boundary follow it, as it follows two centroids.
        density, index = np.exp((k - 3) / 2 * np.log1p(-(inner**2))), np.arange(count - 1)
        slopes = np.zeros((count, count))
        for cell in (index, index + 1):
            for neighbour in (index, index + 1):
                slopes[cell, neighbour] += density * np.abs(inner - means[cell]) / masses[cell] / 2
        centroids += np.linalg.solve(np.eye(count) - slopes, means - centroids)
    raise ArithmeticError(f"the codebook of {2 * count} centroids for K = {k} did not settle")


def _cells(inner: Array, k: int) -> tuple[Array, Array]:
    """The mass and mean of each cell under (1 − u²)^((k − 3)/2), which is smooth in arcsin u."""
    edges = np.array([0, *np.arcsin(inner), min(math.pi / 2, TAIL / math.sqrt(k))])
    nodes, weights = np.polynomial.legendre.leggauss(48)
    halves = np.diff(edges)[:, None] / 2
    sines = np.sin(edges[:-1, None] + halves * (nodes + 1))
    masses = halves * weights * np.exp((k - 2) / 2 * np.log1p(-(sines**2)))
    return masses.sum(1), (masses * sines).sum(1) / masses.sum(1)
