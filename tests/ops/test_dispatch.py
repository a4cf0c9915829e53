import pytest
import torch

from narrowlab.ops import dispatch, entry, self_check
from narrowlab.ops.dispatch import FallbackWarning, Impl, Op, in_triton, require, trace
from narrowlab.runtime.binaries import BuildFailed
from narrowlab.runtime.device import ADA
from narrowlab.runtime.target import Target

X = torch.ones(4, 4)


def op_with(*impls, reference=torch.neg):
    return Op(
        "negate", reference, lambda plan, x: plan.empty(x.shape, x.dtype), *impls, arithmetic=True
    )


def calling(name, function, device="cpu"):
    return Impl(name, lambda plan, y, x: plan.call(function, x, into=y), device=device)


def picky(plan, y, x):
    plan.call(pytest.fail, "a step of an implementation that did not apply")
    require(False, "needs luck")


@pytest.fixture
def untested_gpu(monkeypatch):
    """The CPU, taken for an Ada card."""
    target = Target(torch.device("cpu"), ADA, ADA)
    vars(target)["kind"] = "cuda"
    monkeypatch.setattr(entry, "target_of", lambda device: target)
    monkeypatch.setattr(dispatch.nvrtc, "why_unavailable", lambda: None)


def test_the_reference_that_ran_is_visible():
    with trace() as ran:
        assert torch.equal(op_with()(X), -X)
    assert (str(ran), ran.emulated) == ("negate=reference", True)


def test_a_named_impl_runs_or_says_why_not():
    op = op_with(Impl("picky", picky, device="cpu"), calling("good", torch.negative))
    assert torch.equal(op(X, impl="good"), -X) and torch.equal(op(X), -X)
    with pytest.raises(ValueError, match="'picky' needs luck"):
        op(X, impl="picky")
    with pytest.raises(ValueError, match="it has picky, good, reference"):
        op(X, impl="other")


def test_a_trace_can_hold_a_call_that_has_a_plan_to_its_reference():
    op = op_with(calling("wrong", torch.abs))
    assert torch.equal(op(X), X)
    with trace(reference_only=True):
        assert torch.equal(op(X), -X)
    assert torch.equal(op(X), X)


@pytest.mark.parametrize(
    ("planner", "reason"), [(picky, "needs luck"), (in_triton("no_triton:planner"), "needs Triton")]
)
def test_falling_back_warns(untested_gpu, planner, reason):
    with pytest.warns(FallbackWarning, match=f"negate runs its PyTorch reference.*{reason}"):
        assert torch.equal(op_with(Impl("picky", planner))(X), -X)


def test_so_does_a_kernel_that_fails_to_build_where_another_can_serve(untested_gpu):
    def broken(plan, y, x):
        raise BuildFailed("cannot be compiled")

    op = op_with(Impl("broken", broken), calling("good", torch.neg, "cuda"))
    with pytest.warns(FallbackWarning, match="'broken' is off: it cannot be compiled"):
        assert torch.equal(op(X), -X)


@pytest.mark.parametrize(
    ("function", "fault"),
    [(torch.abs, "disagreed with the reference"), (torch.inverse, "singular")],
)
def test_on_untested_hardware_a_bad_kernel_is_caught_at_first_use(untested_gpu, function, fault):
    op = op_with(calling("bad", function, "cuda"), calling("good", torch.negative, "cuda"))
    with pytest.warns(FallbackWarning, match=fault), trace() as ran:
        assert torch.equal(op(X), -X)
    assert str(ran) == "negate=good"
    with pytest.raises(ValueError, match=fault):
        op(X, impl="bad")


def test_the_self_check_takes_a_sample_of_rows_and_only_once(untested_gpu):
    checked = []
    op = op_with(
        calling("good", torch.neg, "cuda"), reference=lambda x: checked.append(len(x)) or -x
    )
    for rows in (5000, 5000, 6000):
        assert op(torch.ones(rows, 4)).sum() == -4 * rows
    assert checked == [self_check.ROWS]


def test_a_nan_in_the_input_only_puts_the_self_check_off(untested_gpu, recwarn):
    op = op_with(calling("bad", torch.abs, "cuda"))
    assert op(X * torch.nan).isnan().all() and not recwarn
    with pytest.warns(FallbackWarning):
        assert torch.equal(op(X), -X)
