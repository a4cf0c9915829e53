"""What the layers that share an input have seen of it, and the weights that follow from that.

A layer gets x̃ from the quantized layers before it, where the dense model gave it x. It is aimed at
the dense model's output, so that it also undoes what it can of their errors. If its output is added
to a residual, it is aimed at the dense model's sum.
"""

import torch
from torch import Tensor, nn

from narrowlab.convert.calibration.samples import Sample, input_rows, output_rows
from narrowlab.nn.dense import shape_of, weight_of
from narrowlab.numerics.scales import SMALLEST_SCALE

PATCHES = 16384  # that a convolution uses of its inputs, if it has more; neighbours overlap anyway
BAND = 192  # rows of the Hessian in one product, at least
ROWS = 2048  # in one product: enough for full speed, and few enough for their fp32 copies
CAUTION = 4  # aiming is damped this many times as much as rounding, since it overfits sooner


class Moments:
    def __init__(self, layers: list[nn.Module], calls: int) -> None:
        self.layers, self.calls, self.rows = layers, calls, 0
        self.k, device = shape_of(layers[0])[1], weight_of(layers[0]).device
        self.hessian = torch.zeros(self.k, self.k, dtype=torch.float32, device=device)  # x̃ᵀx̃
        self.drift = torch.zeros_like(self.hessian)  # (x − x̃)ᵀx̃
        self.residual_drift: Tensor | int = 0  # the same for the residual of a lone layer
        self._draws = torch.Generator().manual_seed(0)

    def add(self, ours: Sample, dense: Sample | None) -> None:
        """A call of the first layer in the quantized model, and the same call in the dense one."""
        layer, kept = self.layers[0], self._kept(ours.y)
        if dense is None or dense.x.shape != ours.x.shape or getattr(layer, "groups", 1) > 1:
            dense = Sample(ours.x, ours.y)
        parts = [input_rows(layer, one.x, kept) for one in (ours, dense)]
        if ours.residual is not None and dense.residual is not None and len(self.layers) == 1:
            parts += [output_rows(layer, y, kept) for y in (ours.residual, dense.residual, dense.y)]
        for rows in zip(*(part.split(ROWS) for part in parts), strict=True):
            if len(rows[0]):
                self._add_rows(*(one.float() for one in rows))

    def _add_rows(self, x: Tensor, dense_x: Tensor, *sums: Tensor) -> None:
        drift = dense_x - x
        # Rows this far apart are other tokens, which a router has sent another way.
        emphasis = (drift.norm(dim=1, keepdim=True) <= dense_x.norm(dim=1, keepdim=True)).float()
        if sums:  # the next norm divides a token's error by the size of its sum
            residual, dense_residual, dense_y = sums
            sizes = (dense_residual + dense_y).square_().mean(1, keepdim=True)
            usual = _median(sizes).clamp(min=SMALLEST_SCALE)
            emphasis *= usual / sizes.maximum(usual)
        weighted, band = x * emphasis, max(BAND, self.k // 8)
        for start in range(0, self.k, band):  # it is symmetric, so only as far as the diagonal
            end = start + band
            self.hessian[start:end, :end].addmm_(x[:, start:end].T, weighted[:, :end])
        self.drift.addmm_(drift.T, weighted)
        if sums:
            self.residual_drift += (dense_residual - residual).T @ weighted
        self.rows += len(x)

    def _kept(self, y: Tensor) -> Tensor | None:
        """Which positions of a convolution's output to use."""
        if not isinstance(self.layers[0], nn.Conv2d):
            return None
        positions, wanted = y.numel() // y.shape[-3], -(-max(PATCHES, 4 * self.k) // self.calls)
        return torch.randperm(positions, generator=self._draws, device="cpu")[:wanted].to(y.device)

    def expect_finite(self, label: str) -> None:
        if not self.hessian.diagonal().isfinite().all() & self.drift.sum().isfinite():
            raise ValueError(
                f"the input of {label} holds NaN or infinity on the calibration batches; "
                "nothing was converted"
            )

    def conclude(self) -> tuple[list[Tensor], Tensor]:
        """The weight for each layer to come near, and the damped Hessian that says how near."""
        hessian, energy = self.hessian, self.hessian.diagonal().clone()
        hessian += hessian.tril_().tril(-1).T
        # A channel that was dead here may not be on other inputs, so it counts as a typical one.
        typical = _median(energy).maximum(energy.mean() * 1e-3)
        trust = 0.5 * self.rows / (self.rows + 16)
        damping = torch.where(typical > 0, typical, 1.0).lerp(energy, trust)
        # Chance correlations grow as rows get fewer, and must not be relied on.
        scarcity = self.k / self.rows
        damping *= 0.01 + 0.6 * max(scarcity, scarcity**0.5)
        hessian.diagonal().copy_(energy + CAUTION * damping)
        factor = torch.linalg.cholesky(hessian)
        hessian.diagonal().copy_(energy + damping)
        return [self._aim(weight_of(layer).float(), factor) for layer in self.layers], hessian

    def _aim(self, weight: Tensor, factor: Tensor) -> Tensor:
        """The weight that gives the dense model's output from our inputs, by ridge regression."""
        pull = weight @ self.drift + self.residual_drift
        half = torch.linalg.solve_triangular(factor.T, pull, upper=True, left=False)
        return weight + torch.linalg.solve_triangular(factor, half, upper=False, left=False)


def _median(values: Tensor) -> Tensor:
    """torch's own is refused on CUDA under `use_deterministic_algorithms`."""
    return values.flatten().sort().values[values.numel() // 2]
