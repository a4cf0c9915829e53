import pytest
import torch

from narrowlab.ops.dispatch import FallbackWarning, Impl, Op, trace

X = torch.ones(4, 4)


def op_with(*impls):
    return Op("negate", torch.neg, *impls, arithmetic=True)


def test_the_reference_that_ran_is_visible():
    with trace() as ran:
        assert torch.equal(op_with()(X), -X)
    assert (str(ran), ran.emulated) == ("negate=reference", True)


def test_a_named_impl_runs_or_says_why_not():
    op = op_with(Impl("good", "torch:negative"), Impl("picky", "torch:neg", lambda x: "needs luck"))
    assert torch.equal(op(X, impl="good"), -X)
    with pytest.raises(ValueError, match="'picky' needs luck"):
        op(X, impl="picky")
    with pytest.raises(ValueError, match="it has good, picky, reference"):
        op(X, impl="other")


@pytest.mark.parametrize(
    ("target", "fault"),
    [("torch:abs", "disagreed with the reference"), ("torch:inverse", "failed")],
)
def test_on_untested_hardware_a_bad_kernel_is_caught_at_first_use(target, fault):
    op = op_with(Impl("bad", target))
    with pytest.warns(FallbackWarning, match=fault), pytest.raises(ValueError, match=fault):
        op(X, impl="bad")


@pytest.mark.gpu
def test_falling_back_on_a_gpu_warns():
    with pytest.warns(FallbackWarning, match="needs luck"):
        y = op_with(Impl("picky", "torch:neg", lambda x: "needs luck"))(X.cuda())
    assert torch.equal(y.cpu(), -X)
