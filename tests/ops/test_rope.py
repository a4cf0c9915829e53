import pytest
import torch

from narrowlab.ops.dispatch import trace
from narrowlab.ops.elementwise.rope import norm_rope, op
from support import error, tokens


def problem(shape, dtype, device):
    batch, count, _, width = shape
    angles = torch.randn(batch, count, width // 2, device=device) * 3
    x = tokens(*shape, device=device, dtype=dtype) * 300  # whose squares overflow fp16
    return x, 1 + tokens(width, device=device, dtype=dtype) / 4, torch.polar(angles**0, angles)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 33, 30, 128), torch.bfloat16),
        ((1, 5, 37, 96), torch.float16),
        ((3, 1, 2, 2), torch.float32),
        ((1, 0, 30, 128), torch.bfloat16),
    ],
)
def test_it_matches_float64(shape, dtype, device):
    x, weight, turns = problem(shape, dtype, device)
    x[:, :1, 0] = 0
    normed = x.double() * (x.double().square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight
    turned = torch.complex(normed[..., ::2], normed[..., 1::2]) * turns[:, :, None]
    with trace() as ran:
        y = norm_rope(x.transpose(1, 2).contiguous().transpose(1, 2), weight, turns, 1e-5)
    assert y.shape == shape and y.dtype == dtype and y.is_contiguous() and not y[:, :1, 0].any()
    assert (
        not y.numel()
        or error(y, torch.view_as_real(turned).flatten(3)) < torch.finfo(dtype).eps * 2
    )
    assert not y.numel() or ran.chosen[op.name].name == ("triton" if x.is_cuda else "reference")


@pytest.mark.parametrize(("width", "is_normed"), [(128, False), (96, True)])
def test_halves_turn_as_neighbours_do(width, is_normed, device):
    x, weight, turns = problem((2, 7, 5, width), torch.float32, device)
    order = torch.arange(width, device=device).view(2, -1).T.flatten()
    weights = (weight, weight[order]) if is_normed else (None, None)
    y = norm_rope(x, weights[0], turns, 1e-5, halves=True)
    assert error(y[..., order], op.reference(x[..., order], weights[1], turns, 1e-5)) < 1e-6


@pytest.mark.parametrize("first", [0, 3])
def test_two_sources_are_read_where_they_lie_and_joined(first, device):
    wide, weight, turns = problem((2, 9, 6, 64), torch.bfloat16, device)
    before, x = wide[:, :first, :2], wide[:, first:].contiguous()[:, :, 4:]
    y = norm_rope(x, weight, turns, 1e-5, False, before, 2 * weight)
    parts = (before, 2 * weight, turns[:, :first]), (x, weight, turns[:, first:])
    assert error(y, torch.cat([op.reference(*part, 1e-5) for part in parts], 1)) < 1e-3


@pytest.mark.parametrize("heads", [1, 12, 40])
def test_a_weight_for_all_heads_normalizes_them_together(heads, device):
    x, _, turns = problem((2, 3, heads, 128), torch.float32, device)
    x, weight = x * torch.rand(heads, 1, device=device), torch.rand(heads * 128, device=device)
    normed = torch.rms_norm(x.flatten(2), weight.shape, weight, 1e-5).view(x.shape)
    assert error(norm_rope(x, weight, turns, 1e-5), op.reference(normed, None, turns, 0)) < 1e-6


def test_a_repeated_call_reads_its_own_arguments(device):
    for _ in range(3):
        arguments = *problem((2, 5, 3, 64), torch.bfloat16, device), 1e-5
        assert torch.equal(norm_rope(*arguments), op(*arguments))


def test_a_conjugated_table_turns_the_other_way(device):
    x, weight, turns = problem((1, 4, 2, 8), torch.float32, device)
    norm_rope(x, weight, turns, 1e-5)
    expected = op.reference(x, weight, turns.conj(), 1e-5)
    torch.testing.assert_close(norm_rope(x, weight, turns.conj(), 1e-5), expected)


def test_a_table_for_other_tokens_is_refused():
    x, weight, turns = problem((1, 4, 2, 8), torch.float32, "cpu")
    with pytest.raises(ValueError, match=r"shape \(1, 4, 4\)"):
        norm_rope(x, weight, turns[:, :3], 1e-5)


@pytest.mark.gpu
@pytest.mark.xdist_group("tens of gigabytes")
def test_the_last_tokens_of_a_huge_input_are_right():
    x, weight, turns = problem((1, 1, 30, 128), torch.bfloat16, "cuda")
    count = 2**31 // x.numel() + 2
    y = norm_rope(x.repeat(1, count, 1, 1), weight, turns.repeat(1, count, 1), 1e-5)
    assert torch.equal(y[:, -1:], norm_rope(x, weight, turns, 1e-5))
