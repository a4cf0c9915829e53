"""With a stand-in for the kernel, so that the way to it is tested where there is no GPU."""

from operator import itemgetter

import pytest
import torch

from narrowlab.ops.dispatch import trace
from narrowlab.ops.shortcuts import Launched, Shortcuts


class Recorder:
    """Reads row `index` of its second input, and records how it was reached."""

    def __init__(self):
        self.checks, self.launches, self.shortcuts = 0, [], Shortcuts(self.checked)

    def __call__(self, x, table, index=1, out=None):
        return self.shortcuts.run((x, table), (index,), out)

    def checked(self, inputs, options, out):
        self.checks += 1
        x, table = inputs
        out = torch.empty(x.shape) if out is None else out
        read = [x.contiguous(), table[options[0]]]
        return out, Launched(lambda to: self.launches.append(list(to)), read, [out], itemgetter(0))


@pytest.fixture
def op():
    op = Recorder()
    op(torch.ones(2, 8), torch.ones(2, 8))
    return op


def test_a_like_call_launches_on_its_own_addresses(op):
    x, table = torch.ones(2, 8), torch.ones(2, 8)
    y = op(x, table)
    assert (op.checks, y.shape) == (1, (2, 8))
    assert op.launches == [[x.data_ptr(), table[1].data_ptr(), y.data_ptr()]]


@pytest.mark.parametrize(
    "table",
    [
        torch.ones(3, 8),
        torch.ones(2, 16)[:, :8],
        torch.ones(2, 8).int(),
        torch.ones(2, 8, requires_grad=True),
        torch.ones(17)[1:].view(2, 8),
    ],
    ids=["shape", "strides", "dtype", "gradient", "alignment"],
)
def test_any_difference_is_checked_in_full(op, table):
    op(torch.ones(2, 8), table)
    assert (op.checks, op.launches) == (2, [])


def test_other_options_and_traces_are_checked_in_full(op):
    op(torch.ones(2, 8), torch.ones(2, 8), index=0)
    with trace():
        op(torch.ones(2, 8), torch.ones(2, 8))
    assert (op.checks, op.launches) == (3, [])


def test_a_call_that_copied_its_input_is_never_repeated(op):
    for _ in range(2):
        op(torch.ones(8, 2).T, torch.ones(2, 8))
    assert (op.checks, op.launches) == (3, [])


def test_one_tensor_may_come_twice_but_out_may_not_overlap_it(op):
    x, out = torch.ones(3, 8), torch.ones(2, 8)
    first = x[:2]
    assert [op(first, first, out=out) is out for _ in range(2)] == [True, True]
    assert (op.checks, len(op.launches)) == (2, 1)
    op(first, first, out=x[1:])
    assert (op.checks, len(op.launches)) == (3, 1)
