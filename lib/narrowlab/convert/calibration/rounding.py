"""Rounding a weight so that its errors cancel on the inputs that it will get.

The loss of a row is d·H·dᵀ, where d is its error. With H = R·Rᵀ and R upper triangular, that is
Σ (d·R)ⱼ², whose j-th term depends on no later column. So columns are rounded in turn, each to the
code that best makes up for those before it, as in GPTQ. A group is rounded under all its candidate
scales at once, and each row keeps the one with the least true loss.

On a GPU the time goes to launches, four to eight a column, so no loop waits for the device.
"""

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.convert.calibration.grids import Grid, grid_of
from narrowlab.formats.base import Format, Tensors
from narrowlab.numerics.scales import SMALLEST_SCALE

UNGROUPED = 16  # columns between two updates of the rest, where the format has no groups
PANEL = 256  # columns whose errors reach all the later ones in one product


def round_layers(
    format: Format,
    weights: list[Tensor],
    joined: list[bool],
    hessian: Tensor,
    units: list[Tensor] | None = None,
) -> list[Tensors]:
    """The stored tensors of fp32 weights that share an input, and are rounded as one matrix."""
    zeros = format.padded((1, len(hessian)))[1] - len(hessian)
    grid = grid_of(format, len(hessian) + zeros, hessian.device)
    if zeros:  # errors in the padding cost nothing, but a weight there would stretch the scales
        hessian = torch.block_diag(hessian, hessian.diagonal().min().expand(zeros).diag())
    weights = [grid.rotate(functional.pad(weight, (0, zeros))) for weight in weights]
    units, sizes = units or list(map(grid.units, weights, joined)), list(map(len, weights))
    for weight, unit in zip(weights, units, strict=True):
        weight /= unit[:, None].clamp(min=SMALLEST_SCALE)
    rotated = grid.rotate(grid.rotate(hessian).T)
    # A rotation spreads the rounding errors of huge channels, which can outweigh the damping.
    rotated.diagonal().mul_(1 + len(rotated) * 2**-22)
    codes, scales = round_weight(torch.cat(weights), rotated, grid)
    found = zip(codes.split(sizes), scales.split(sizes), units, strict=True)
    return [grid.store(*(part.clone() for part in layer)) for layer in found]


def column_order(energy: Tensor, group: int) -> Tensor:
    """The busiest first, while many others can still make up for them. Groups stay together."""
    groups = energy.view(-1, group or 1)
    outer = groups.sum(1).argsort(descending=True, stable=True)
    inner = groups[outer].argsort(dim=1, descending=True, stable=True)
    return (outer[:, None] * groups.shape[1] + inner).flatten()


def round_weight(weight: Tensor, hessian: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """(N, K) codes and (N, groups) scales, for a rotated weight that is divided by its units."""
    size, (n, k) = grid.group or UNGROUPED, weight.shape
    order = column_order(hessian.diagonal(), grid.group)
    backwards = order.flip(0)
    factor = torch.linalg.cholesky(hessian[backwards[:, None], backwards]).flip(0, 1)
    tiles = factor.view(k // size, size, k // size, size)
    corners = tiles.diagonal(dim1=0, dim2=2).permute(2, 1, 0)  # transposed, so lower triangular
    eye = torch.eye(size, dtype=weight.dtype, device=weight.device)
    inverses = torch.linalg.solve_triangular(corners, eye.expand_as(corners), upper=False)
    errors = weight.T[order].contiguous()  # each column's value until it is rounded
    pushes, codes = torch.zeros_like(errors), torch.empty_like(errors)
    scales = weight.new_empty(k // size, n)
    for first in range(0, k, PANEL):
        last = min(first + PANEL, k)
        for start in range(first, last, size):
            here, index = slice(start, start + size), start // size
            push = pushes[here].addmm_(factor[first:start, here].T, errors[first:start])
            wanted = torch.addmm(errors[here], inverses[index], push)
            codes[here], scales[index] = _round_group(wanted, corners[index], grid)
            grid.miss(errors[here], codes[here], scales[index], out=errors[here])
        pushes[last:].addmm_(factor[first:last, last:].T, errors[first:last])
    places = order[::size].argsort()
    return codes[order.argsort()].T.contiguous(), scales[places].T.contiguous()


def _round_group(wanted: Tensor, corner: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """The codes and scales of a (group, N) block, whose loss is |corner·error|² in each column."""
    scales = grid.candidates(wanted)
    size, flat = len(wanted), scales.flatten()
    feedback = corner / corner.diagonal()[:, None]
    targets = wanted.repeat(1, len(scales))
    codes, misses = targets.clone(), torch.empty_like(targets)
    rows = zip(targets, codes, misses, feedback, strict=True)
    for column, (target, code, miss, shares) in enumerate(rows):
        grid.round_(code.addmv_(misses[:column].T, shares[:column]).div_(flat))
        grid.miss(target, code, flat, out=miss)
    if len(scales) == 1:
        return codes, flat
    best = (corner @ misses).square_().sum(0).view_as(scales).min(0, keepdim=True).indices
    chosen = codes.view(size, *scales.shape).take_along_dim(best[None], 1)
    return chosen[:, 0], scales.gather(0, best)[0]
