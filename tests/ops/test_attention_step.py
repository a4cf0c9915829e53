import pytest
import torch

from narrowlab.ops.attention.step import Heads, Past, attend
from narrowlab.ops.dispatch import trace
from support import error, tokens

BF16, FP16 = torch.bfloat16, torch.float16
pytestmark = pytest.mark.filterwarnings("error::narrowlab.ops.dispatch.FallbackWarning")


def problem(device, length, starts=(0,), shape=(8, 2, 128), window=None, norm=False, dtype=BF16):
    """Whatever must not be read holds NaN."""

    def random(*shape):
        return tokens(*shape, device=device, dtype=dtype)

    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    batch, (count, kv_count, width) = len(starts), shape
    cache = random(2, batch, kv_count, length + 7, width)
    cache[..., length:, :] = torch.nan
    for sequence, start in enumerate(starts):
        cache[:, sequence, :, : max(start, length + 1 - (window or length + 1))] = torch.nan
    arrivals = integers(0).repeat(batch, count)
    past = Past(cache[0].clone(), cache[1].clone(), integers(*starts), integers(length), arrivals)
    angles = torch.randn(batch, 1, width // 2, device=device) * 3
    heads = Heads(2 * width**-0.5, window, *((random(width), random(width), 0.1) if norm else ()))
    q, k, v = (random(batch, 1, n, width) for n in (count, kv_count, kv_count))
    return q, k, v, torch.polar(angles**0, angles), past, heads


def in_float64(q, k, v, turns, past, heads):
    """The result, and the new keys."""

    def turned(x, gains):
        x = x[:, 0].double()
        if gains is not None:
            x = x * (x.square().mean(2, keepdim=True) + heads.eps).rsqrt() * gains
        pairs = torch.complex(*x.chunk(2, 2)) * turns
        return torch.cat([pairs.real, pairs.imag], 2)

    q, k, end, results = turned(q, heads.q_gains), turned(k, heads.k_gains), int(past.length), []
    q = q.to(v.dtype).double()  # as in the model; a large key magnifies this rounding
    for i, start in enumerate(past.starts.tolist()):
        first = max(start, end + 1 - (heads.window or end + 1))
        keys = torch.cat([past.keys[i, :, first:end], k[i, :, None]], 1)
        values = torch.cat([past.values[i, :, first:end], v[i, 0, :, None]], 1).double()
        scores = q[i].view(len(keys), -1, q.shape[2]) @ keys.mT * heads.scale
        results.append((scores.softmax(2) @ values).flatten(0, 1))
    return torch.stack(results)[:, None], k


def check(*arguments):
    (q, _, v, _, past, _), (expected, new_keys) = arguments, in_float64(*arguments)
    end, before, eps = int(past.length), past.keys.clone(), torch.finfo(q.dtype).eps
    with trace() as ran:
        y = attend.run(arguments)
    assert q.is_cuda <= (ran.chosen["attention_step"].name == "cuda")
    assert y.shape == q.shape and max(map(error, y, expected)) < 2 * eps
    assert error(past.keys[:, :, end], new_keys) < eps
    assert torch.equal(past.values[:, :, end], v[:, 0]) and not past.arrivals.any()
    before[:, :, end] = past.keys[:, :, end]
    torch.testing.assert_close(past.keys, before, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(attend.run(arguments), y)


@pytest.mark.parametrize("length", [0, 1, 16, 77, 240, 241, 4097, 9000])
def test_it_matches_float64_at_any_length(length, device):
    check(*problem(device, length))


@pytest.mark.parametrize(
    "options",
    [
        {"starts": (0, 599, 600, 13)},
        {"starts": (0, 590), "window": 300},
        {"window": 1},
        {"shape": (9, 3, 64), "dtype": FP16},
        {"shape": (14, 2, 64), "norm": True},
        {"shape": (4, 4, 128), "norm": True, "starts": (5, 0)},
        {"shape": (22, 2, 256), "starts": (400, 3)},
    ],
    ids=str,
)
def test_padding_windows_norms_and_groups(options, device):
    check(*problem(device, 600, **options))


def test_a_sink_far_above_the_rest_and_huge_values_stay_finite(device):
    q, k, v, turns, past, heads = problem(device, 700)
    past.keys[:, :, 0] *= 30
    past.values.mul_(1e5)
    check(q, k, v, turns, past, heads)


def test_a_cache_that_would_be_copied_or_overrun_is_refused():
    *token, past, heads = problem("cpu", 5)
    with pytest.raises(ValueError, match="a write would be lost"):
        attend.run((*token, past._replace(keys=past.keys.mT.contiguous().mT), heads))
    with pytest.raises(ValueError, match=r"values must be .* of shape \(1, 2, 12, 128\)"):
        attend.run((*token, past._replace(values=past.values[:, :, :6]), heads))
