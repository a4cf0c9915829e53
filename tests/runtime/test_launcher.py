"""The C++ launcher and the Python one must tell the same calls apart, and launch alike."""

import ctypes
import struct
import sys
from itertools import combinations
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from narrowlab.ops import FromFp8, FromTable
from narrowlab.runtime import builder, driver, launcher
from narrowlab.runtime.kernel import Kernel, Struct
from narrowlab.runtime.plan import tensors_in
from narrowlab.runtime.target import Target


class Recorder:
    """Stands for the driver, so that the way to a launch is tested where there is no GPU."""

    def __init__(self):
        self.launches, self.status = [], 0
        function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)
        functions = {f"cu{name}": function(lambda *_: 0) for name in launcher.DRIVER.split()}
        self.cuda = SimpleNamespace(**functions | {"cuLaunchKernelEx": function(self.from_cpp)})

    def from_cpp(self, config, function, parameters, extra):
        packed = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, 32)
        self.from_python(None, struct.unpack("2I", ctypes.string_at(config, 8)), 0, packed, ())
        return self.status

    def from_python(self, kernel, grid, stream, packed, maps):
        self.launches.append((grid, *struct.unpack("PPPi4x", packed)))
        driver.checked(self.status * (kernel is not None))


@pytest.fixture(scope="module")
def native():
    if sys.platform != "linux":
        pytest.skip("it serves CUDA, and so is built on Linux alone")
    recorder = Recorder()
    return launcher.in_cpp(recorder.cuda), recorder


@pytest.fixture(params=["python", "native"])
def launching(request, monkeypatch):
    chosen, recorder = launcher.IN_PYTHON, Recorder()
    if request.param == "native":
        chosen, recorder = request.getfixturevalue("native")
    recorder.launches, recorder.status = [], 0
    monkeypatch.setattr(driver, "launch", recorder.from_python)
    monkeypatch.setattr(builder, "_stream", lambda index: 0)
    return chosen, recorder


@pytest.fixture
def sign(launching):
    return launching[0].signature


def two_launches(x, table, out=None):
    """The first reads row 1 of the table and writes scratch memory, which the second reads."""
    plan = builder.PlanBuilder(target := Target(torch.device("cpu")))
    kernel = Kernel("kernel", b"", target, Struct("PPPi"), (0,), 32, 0)
    kernel.loaded = driver.Loaded(1, 0, 0, 32, 0, 0, 0, (0,))
    x, table, *out = map(plan.input, tensors_in((x, table, out)))
    hidden, more, y = (plan.empty(x.shape, x.dtype) for _ in range(3))
    plan.launch(kernel, (3, 2), x, table[1], hidden, -7)
    plan.launch(kernel, (1, 1), more, None, y, 5)
    if out:
        plan.write(y, out[0])
    return plan.finish(out[0] if out else y)


def test_a_plan_launches_on_each_calls_own_addresses(launching):
    (chosen, recorder), plan = launching, two_launches(torch.ones(2, 8), torch.ones(2, 8))
    x, table = torch.ones(2, 8), torch.ones(2, 8)
    y = chosen.run(plan, slots := [x, table])
    scratch = slots[-1].data_ptr()
    assert y.shape == (2, 8) and recorder.launches == [
        ((3, 2), x.data_ptr(), table[1].data_ptr(), scratch, -7),
        ((1, 1), scratch + builder.LINE, 0, y.data_ptr(), 5),
    ]


def test_the_drivers_error_is_raised(launching, monkeypatch):
    (chosen, recorder), x = launching, torch.ones(2, 8)
    strings = SimpleNamespace(cuGetErrorString=lambda status: (0, b"no luck"), CUresult=int)
    monkeypatch.setattr(driver, "api", lambda: strings)
    recorder.status = 1
    with pytest.raises(RuntimeError, match="CUDA error: no luck"):
        chosen.run(two_launches(x, x), [x, x])


@pytest.mark.parametrize("launching", ["native"], indirect=True)
def test_a_repeat_keeps_nothing_alive_and_leaves_an_overlap_to_python(launching):
    (chosen, recorder), whole = launching, torch.ones(4, 8)
    x, out = torch.ones(2, 8), whole[:2]
    plan = two_launches(x, x, out)._replace(apart=((2, 0, -64, 64),))
    plans, before = {chosen.signature(x, x, out): plan}, list(map(sys.getrefcount, (x, out)))
    assert [chosen.repeat(plans, x, x, out) is out for _ in range(3)] == [True] * 3
    assert list(map(sys.getrefcount, (x, out))) == before
    assert (len(recorder.launches), recorder.launches[-1][3], out._version) == (
        6,
        out.data_ptr(),
        3,
    )
    assert chosen.repeat(plans, whole[2:], x, out) is out
    assert chosen.repeat(plans, whole[1:3], x, out) is chosen.repeat(plans, x, x, None) is None


def distinct_values(device):
    def ones(*shape, **options):
        return torch.ones(shape, device=device, **options)

    tensors = [ones(), ones(1), ones(2, 8), ones(8, 2), ones(8, 2).T, ones(2, 16)[:, :8]]
    tensors += [ones(17)[1:].view(2, 8), ones(2, 8, requires_grad=True), nn.Parameter(ones(2, 8))]
    for dtype in (torch.bfloat16, torch.float16, torch.int8, torch.uint8, torch.float8_e4m3fn):
        tensors += [ones(2, 8).to(dtype), dtype]
    if device.type != "cpu":
        tensors.append(torch.ones(2, 8))
    scalars = [None, 0, 1, -1, True, 1.0, 1e-5, "", "1", "é", "exactly8", "exactly8\0", "exactly8+"]
    x = ones(2)
    nested = [(), [], {}, (x, x), (x, None), (None, x), ((x,), x), ((x, x),), [x, x]]
    nested += [{"a": x}, {"b": x}, FromFp8(x, x), FromTable(x, x, 0), FromTable(x, x, 1)]
    return tensors + scalars + nested


def test_keys_are_equal_just_where_the_calls_are_alike(sign, device):
    keys, again = ([sign(one) for one in distinct_values(device)] for _ in range(2))
    assert None not in keys and keys == again and list(map(hash, keys)) == list(map(hash, again))
    assert all(a != b for a, b in combinations(keys, 2))


class Subclass(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return NotImplemented


@pytest.mark.parametrize(
    "value",
    [
        object(),
        torch.ones(2, device="meta"),
        torch.ones(2).to_sparse(),
        torch.Tensor._make_wrapper_subclass(Subclass, (2,)),
    ],
    ids=["object", "meta", "sparse", "subclass"],
)
def test_what_cannot_be_described_has_no_key(sign, value):
    assert sign(torch.ones(2), [value]) is None


def test_nor_has_a_batched_tensor(sign):
    keys = []
    torch.vmap(lambda row: keys.append(sign(row)) or row)(torch.ones(2, 2))
    assert keys == [None]


@pytest.mark.parametrize("launching", ["native"], indirect=True)
def test_the_native_buffers_cannot_overflow(sign):
    (circle := []).append(circle)
    for value in ("x" * 33000, [torch.ones(1)] * 257, [None] * 4100, circle, 2**64, "\ud800"):
        assert sign(value) is None
