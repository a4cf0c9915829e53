"""Plans are made, and their kernels compiled, for GPUs that are not here."""

import pytest
import torch

from narrowlab.formats.registry import BY_NAME
from narrowlab.ops import codebook
from narrowlab.ops.dispatch import NotApplicable
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize import quantize_tokens
from narrowlab.ops.scaled_gemm import joint, scaled_gemm
from narrowlab.ops.survey import examples
from narrowlab.runtime import device, nvrtc
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.plan import Launch, replaced
from narrowlab.runtime.target import Target
from support import tokens, with_slow

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.skipif(bool(nvrtc.why_unavailable()), reason="needs NVRTC"),
    pytest.mark.filterwarnings("error::narrowlab.ops.dispatch.FallbackWarning"),
]

KIB_OF_SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
TARGETS = {
    number: Target(torch.device("cuda", 0), *[divmod(number, 10)] * 2, 132, kib << 10)
    for number, kib in KIB_OF_SHARED_MEMORY.items()
}
EXAMPLES = examples(tokens(256, 256))
BF16 = torch.bfloat16


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def planned(architecture, planner, *arguments, **options):
    plan = PlanBuilder(TARGETS[architecture])
    return plan.finish(planner(plan, *replaced(arguments, torch.Tensor, plan.input), **options))


def kernels(plan):
    return [step.kernel for step in plan.steps if type(step) is Launch]


def planned_layer(architecture, name, m, k=3072, n=3072):
    format = BY_NAME[name]
    stored = {
        key: meta(*slot.shape, dtype=slot.dtype) for key, slot in format.layout((n, k)).items()
    }
    return planned(architecture, format.plan_linear, meta(m, k), stored, meta(n), (n, k))


@pytest.mark.parametrize(
    "architecture",
    with_slow(TARGETS, lambda one: one not in (80, 90)),
)
def test_every_implementation_compiles_or_has_a_reason_of_its_own(architecture):
    for op, *arguments in EXAMPLES.values():
        assert (
            op.impls["reference"] not in planned(architecture, op.plan, *arguments).chosen.values()
        )
        for impl in [one.name for one in op.impls.values() if one.device == "cuda"]:
            try:
                plan = planned(architecture, op.plan, *arguments, impl=impl)
            except NotApplicable as error:
                assert "compiled" not in error.reason and "bytes" not in error.reason, error
            else:
                assert all(one.binary.startswith(b"\x7fELF") for one in kernels(plan))


@pytest.mark.parametrize(
    ("name", "architecture", "is_emulated"),
    [
        *[(name, 86, True) for name in ("convrot4", "w4a4", "w8a8fp8")],
        ("convrot8", 86, False),
        ("convrot8", 103, True),
        ("convrot4", 90, True),
        ("convrot4", 121, False),
        ("w8a8fp8", 89, False),
    ],
)
def test_a_large_layer_has_kernels_that_say_if_they_emulate(name, architecture, is_emulated):
    chosen = planned_layer(architecture, name, 4096).chosen.values()
    assert "reference" not in [one.name for one in chosen]
    assert any(one.emulated for one in chosen) == is_emulated


@pytest.mark.parametrize(("k", "dtype"), [(16384, BF16), (28672, BF16), (16384, torch.float32)])
def test_wide_rotations_fit_an_rtx_card(k, dtype):
    x, basis = meta(4, k, dtype=dtype), (meta(k, dtype=torch.int32), meta(k, dtype=torch.int8))
    for op, *arguments in [(codebook.rotate, *basis), (quantize_tokens, "int8", 256)]:
        (kernel,) = kernels(planned(86, op.plan, x, *arguments))
        assert kernel.shared_bytes <= 99 << 10


def test_a_codebook_layer_needs_few_kernels_for_all_lengths():
    lengths = *range(1, 1400, 7), *range(1400, 9000, 150)
    assert len({one for m in lengths for one in kernels(planned_layer(90, "codebook4", m))}) == 10


@pytest.mark.parametrize("architecture", [pytest.param(86, marks=pytest.mark.slow), 90])
@pytest.mark.parametrize(
    "name",
    ["int4g32", "w4a16", "w8a16", "codebook4", "codebook4a4", "convrotint7", "convrotbitnet"],
)
def test_no_weight_is_decoded_to_memory_up_to_512_tokens(name, architecture):
    for m, kernel in [(8, "mma"), (17, "tiled"), (512, "tiled")]:
        *before, last = [one.name for one in kernels(planned_layer(architecture, name, m))]
        assert last == f"weight_only_{kernel}"
        assert before in ([], ["producers"], ["codebook_rotate"])


@pytest.mark.parametrize(("name", "tokens"), [("int4g128", 104), ("convrotint4", 256)])
def test_a_narrow_layer_takes_more_tiles_where_the_tensor_cores_have_that_shape(name, tokens):
    *_, launch = [x for x in planned_layer(90, name, 512, 2560, 2560).steps if type(x) is Launch]
    assert (launch.kernel.name, launch.maps[0].box_rows) == ("weight_only_tiled", tokens)


@pytest.mark.parametrize("m", [9, 33, 65, 129, 257, 4097])
@pytest.mark.parametrize("name", ["int4g128", "convrot8"])
def test_the_copy_engine_is_asked_for_no_more_tokens_than_there_are(name, m):
    *_, launch = [one for one in planned_layer(90, name, m, n=12288).steps if type(one) is Launch]
    assert launch.maps[0].box_rows <= m


def test_six_layers_are_one_launch_and_the_same_kernels_serve_any_adapters():
    def launched(*ranks, strength=1.0):
        a, b = (
            Matrix("int8", 256, meta(rows, 256, dtype=torch.int8), meta(rows, dtype=torch.float32))
            for rows in (300, 64)
        )
        stack = [joint.Adapter(meta(rank, 256), meta(64, rank), strength) for rank in ranks]
        layers = [joint.Layer(index // 3, b, None, stack) for index in range(6)]
        return kernels(planned(90, joint.joint_gemm.plan, [a, a], layers, 256, BF16))

    assert [one.name for one in launched()] == ["int8_gemm"]
    assert [one.name for one in launched(32)] == ["producers"] * 6 + ["int8_gemm"] * 2
    assert set(launched(32)) == set(launched(4, 128, 16, strength=0.3))
    assert max(one.arguments.size for one in launched(32)) <= 4096


def test_two_of_tritons_int8_programs_share_a_hopper_multiprocessor():
    a = EXAMPLES["int8 GEMM"][1]._replace(codes=meta(4096, 256, dtype=torch.int8))
    (kernel,) = kernels(planned(90, scaled_gemm.plan, a, a, None, BF16, impl="triton_tma"))
    assert kernel.shared_bytes <= 113 << 10


def test_narrowlab_arch_is_checked(monkeypatch):
    monkeypatch.setenv("NARROWLAB_ARCH", " SM_89 ")
    assert device.imitated() == "sm_89"
    monkeypatch.setenv("NARROWLAB_ARCH", "ada")
    with pytest.raises(ValueError, match="one of sm_80, sm_86, sm_89, sm_120, not 'ada'"):
        device.imitated()
