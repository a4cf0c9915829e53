import pytest
import torch

from narrowlab.ops.dispatch import trace
from narrowlab.ops.elementwise.residual import gated_residual, op
from support import error, tokens


@pytest.mark.parametrize(
    ("shape", "gate_shape", "dtype"),
    [
        ((2, 33, 3840), (2, 1), torch.bfloat16),
        ((2, 33, 3840), None, torch.bfloat16),
        ((3, 5, 17), (3, 5), torch.float16),
        ((2, 1, 1536), (1, 1), torch.float32),
        ((1, 0, 3840), None, torch.bfloat16),
    ],
)
def test_it_matches_float64(shape, gate_shape, dtype, device):
    x, branch = tokens(*shape, 2, device=device, dtype=dtype).unbind(-1)  # neither is contiguous
    branch *= 300  # whose squares overflow fp16
    branch[:, :1] *= shape[1] == 1
    weight = 1 + tokens(shape[2], device=device, dtype=dtype) / 4
    gate = gate_shape and tokens(*gate_shape, 2, shape[2], device=device, dtype=dtype)[:, :, 1]
    wide = branch.double()
    normed = wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight
    with trace() as ran:
        y = gated_residual(x, branch, weight, gate, 1e-5)
    assert y.shape == shape and y.dtype == dtype and y.is_contiguous()
    expected = x + (normed if gate is None else gate * normed)
    assert not y.numel() or error(y, expected) < torch.finfo(dtype).eps * 2
    assert not y.numel() or ran.chosen[op.name].name == ("triton" if x.is_cuda else "reference")


@pytest.mark.parametrize("gate_rows", [0, 1, 5])
def test_a_repeated_call_reads_its_own_arguments(gate_rows, device):
    for _ in range(3):
        x, branch, weight = (tokens(*shape, device=device) for shape in [(2, 5, 64)] * 2 + [(64,)])
        gate = tokens(2, gate_rows, 2, 64, device=device)[:, :, 1] if gate_rows else None
        expected = op(x, branch, weight, gate.expand_as(x) if gate_rows else None, 1e-5)
        assert torch.equal(gated_residual(x, branch, weight, gate, 1e-5), expected)


@pytest.mark.parametrize("gate_rows", [1, 5])
def test_with_no_weight_there_is_no_norm(gate_rows, device):
    x, branch = tokens(2, 2, 5, 3072, device=device)
    gate = tokens(2, gate_rows, 3, 3072, device=device, dtype=torch.float32)[:, :, 1]
    y = gated_residual(x, branch, None, gate, 0.0)
    assert y.dtype == x.dtype and error(y, x + gate.double() * branch) < 2**-8


def test_a_branch_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"\(1, 4, 8\) and \(1, 3, 8\)"):
        gated_residual(tokens(1, 4, 8), tokens(1, 3, 8), tokens(8), None, 1e-5)


@pytest.mark.gpu
@pytest.mark.xdist_group("tens of gigabytes")
def test_the_last_tokens_of_a_huge_input_are_right():
    x, weight = tokens(1, 1, 3840, device="cuda"), tokens(3840, device="cuda")
    many = x.repeat(1, 2**31 // 3840 + 2, 1)
    y = gated_residual(many, many, weight, x, 1e-5)
    assert torch.equal(y[:, -1:], gated_residual(x, x, weight, x, 1e-5))
