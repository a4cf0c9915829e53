"""A quantized layer goes wherever a frozen nn.Linear goes.

Each test runs for every registered format of ours, on the CPU and on the GPU.
"""

import copy
import pickle
import re
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import narrowlab as nl
from support import NAMES, dense, error, mlp, quantized, same_state, tokens

pytestmark = pytest.mark.filterwarnings("error::narrowlab.ops.dispatch.FallbackWarning")
FAMILIES = ["convrot8", "convrotint4", "convrot4", "w8a8fp8", "w4a16", "codebook4a4"]


# These differ from another format in their width alone, so on a CPU `make test-slow` has them.
OTHER_WIDTHS = re.compile("convrotint[2567]|codebook([12567]|[23]a4)")


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.slow] if OTHER_WIDTHS.fullmatch(name) else [])
        for name in NAMES
    ]
)
def name(request):
    return request.param


@pytest.fixture
def layer(name, device):
    return nl.quantize(dense(device=device), name)


@pytest.fixture
def x(device):
    return tokens(17, 256, device=device)


@cache
def usual_error(name):
    """With room for the spread of small samples."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        original, x = dense(1024, 64, bias=False), tokens(64, 1024)
    return 1.4 * error(quantized(original, name)(x), original(x))


def exact(original, x):
    return copy.deepcopy(original).double()(x.double())


class TestShapes:
    @pytest.mark.parametrize("shape", [(0,), (1,), (16,), (33,), (), (2, 3), (2, 0), (2, 1, 3)])
    def test_any_leading_shape_gives_the_same_rows(self, layer, device, shape):
        rows = tokens(40, 256, device=device)
        count = torch.Size(shape).numel()
        y = layer(rows[:count].view(*shape, 256))
        assert y.shape == (*shape, 48)
        torch.testing.assert_close(y.view(-1, 48), layer(rows)[:count], rtol=2**-7, atol=1e-4)

    @pytest.mark.parametrize(("k", "n"), [(100, 48), (257, 48), (10944, 37), (256, 1), (48, 37)])
    def test_odd_layers_are_padded_inside(self, name, device, k, n):
        original, x = dense(k, n, device=device), tokens(65, k, device=device)
        if reason := nl.plan(original, name).reason[0]:
            assert "grow" in reason and (n == 1 or (k, name) == (48, "convrotcomfyw4a4"))
            return
        layer, upstream = quantized(original, name), tokens(65, n, device=device)
        y = layer(x.requires_grad_())
        assert layer.weight.shape == (n, k) and error(y, exact(original, x)) < usual_error(name)
        y.backward(upstream)
        assert error(x.grad, upstream.float() @ layer.weight.float()) < 2**-7

    def test_a_wrong_input_is_named(self, layer, x):
        with pytest.raises(RuntimeError, match=r"\(\.\.\., 256\).*\(17, 128\)"):
            layer(x[:, :128])
        with pytest.raises(RuntimeError, match="int64"):
            layer(x.long())


def test_strided_and_unaligned_inputs_equal_their_copies(layer, device):
    wide = tokens(600, 520, device=device)
    views = wide[:256, :17].T, wide[::40, 8::2], wide[0, :256].expand(5, 256)
    for view in (*views, wide.flatten()[1 : 1 + 17 * 256].view(17, 256)):
        assert torch.equal(layer(view), layer(view.clone(memory_format=torch.contiguous_format)))


class TestRange:
    def test_zeros_stay_zero(self, name, device, x):
        original = dense(bias=False, device=device)
        original.weight[5] = x[3] = 0
        y = quantized(original, name)(x)
        assert y.isfinite().all() and not y[3].any() and not y[:, 5].any()
        original.weight.zero_()
        assert not quantized(original, name)(x).any()

    def test_a_block_of_zeros_does_not_coarsen_its_row(self, name, device):
        original = dense(512, device=device, sigma=0.0002)
        original.weight[:, :256] = 0
        assert error(quantized(original, name).weight, original.weight) < usual_error(name)

    @pytest.mark.parametrize(
        ("dtype", "sigma", "size"),
        [
            (torch.bfloat16, 0.0002, 1),
            (torch.float16, 0.02, 0.001),
            (torch.float16, 0.0002, 100),
            (torch.float16, 2, 100),
            (torch.float32, 0.02, 1),
        ],
    )
    def test_the_error_does_not_depend_on_size(self, name, device, dtype, sigma, size):
        original = dense(bias=False, device=device, dtype=dtype, sigma=sigma)
        x = tokens(17, 256, device=device, dtype=dtype) * size
        y = quantized(original, name)(x)
        assert y.dtype == dtype and error(y, exact(original, x)) < usual_error(name)

    @pytest.mark.parametrize("poison", [torch.nan, torch.inf])
    def test_a_bad_token_spoils_its_own_row_alone(self, layer, x, poison):
        clean = layer(x)
        x[2, 7] = poison
        y = layer(x)
        assert not y[2].isfinite().any() and torch.equal(y[3:], clean[3:])


@pytest.mark.gpu
class TestGpuOnly:
    @pytest.fixture
    def device(self):
        return torch.device("cuda")

    @pytest.mark.xdist_group("tens of gigabytes")
    @pytest.mark.parametrize(("k", "n"), [(3072, 16), (256, 3072), (256, 3073)])
    def test_the_last_rows_beyond_two_to_the_31_elements_are_right(self, name, k, n):
        layer = nl.quantize(dense(k, n, device="cuda"), name)
        x = torch.randn(2**31 // 3072 + 200, k, device="cuda", dtype=torch.bfloat16)
        tail = x[-8192:]  # enough rows that the weight is rounded in the same way
        assert error(layer(x)[-17:], layer(tail)[-17:]) < 2**-8
        del x
        torch.cuda.empty_cache()

    def test_old_memory_does_not_matter(self, layer, x):
        expected = layer(x)
        sizes = [2**power for power in range(8, 22)] * 8
        litter = [torch.full((size,), 0x7F, dtype=torch.uint8, device="cuda") for size in sizes]
        del litter
        assert torch.equal(layer(x), expected)

    @pytest.mark.parametrize("m", [17, 2048])
    def test_a_side_stream_and_a_replayed_graph_equal_eager(self, name, m):
        layer = nl.quantize(dense(256, 2048, device="cuda"), name)
        x, side = tokens(m, 256, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            first = layer(x)
        side.synchronize()
        assert torch.equal(first, layer(x))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x)
        x.normal_()
        layer.weight = tokens(2048, 256, device="cuda")
        graph.replay()
        assert torch.equal(y, layer(x))

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_a_device_that_is_not_current(self, layer, x):
        expected = layer(x)
        assert torch.equal(layer.to("cuda:1")(x.to("cuda:1")).cpu(), expected.cpu())

    def test_the_gpu_and_the_cpu_agree(self, layer, x):
        on_gpu = layer(x)
        assert error(on_gpu, layer.cpu()(x.cpu())) < 2**-7
        with pytest.raises(RuntimeError, match="is on cpu, but input is on cuda:0"):
            layer(x)


class TestLifeCycle:
    def test_casts_do_not_round_the_scales(self, layer, x):
        before = {key: tensor.clone() for key, tensor in layer.tensors.items()}
        layer.half().type(torch.float32).to("cpu", torch.float16).to(x.device)
        assert layer.weight.dtype == layer.bias.dtype == layer(x.half()).dtype == torch.float16
        for key, tensor in layer.tensors.items():
            assert tensor.dtype == before[key].dtype and torch.equal(tensor, before[key])

    def test_copies_are_equal_and_separate(self, layer, x):
        expected = layer(x)
        copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
        layer.weight = torch.zeros(48, 256)
        assert all(torch.equal(twin(x), expected) for twin in copies)

    def test_a_state_dict_goes_through_safetensors(self, layer, name, x, tmp_path):
        save_file(layer.state_dict(), tmp_path / "state.safetensors")
        other = nl.quantize(dense(device=x.device), name)
        other.load_state_dict(load_file(tmp_path / "state.safetensors"))
        assert torch.equal(other(x), layer(x))

    def test_rounded_scales_are_refused(self, layer):
        before, state = copy.deepcopy(layer), layer.state_dict()
        rounded = {
            key: one.half() if one.is_floating_point() else one for key, one in state.items()
        }
        with pytest.raises(RuntimeError, match="float16"):
            layer.load_state_dict(rounded)
        assert same_state(layer, before)

    @pytest.mark.parametrize("offload_buffers", [False, True])
    def test_offload_hooks(self, name, x, offload_buffers):
        from accelerate import cpu_offload

        model = nl.quantize(mlp(x.device), name)
        expected = model(x)
        cpu_offload(model, x.device, offload_buffers=offload_buffers)
        assert torch.equal(model(x), expected) and torch.equal(model(x), expected)


class TestModes:
    def test_a_layer_made_in_inference_mode_can_train(self, name, x):
        with torch.inference_mode():
            layer = nl.quantize(dense(bias=False, device=x.device), name)
            expected = layer(x)
        y = layer(x.requires_grad_())
        y.sum().backward()
        assert torch.equal(y, expected) and x.grad.any()

    def test_autocast(self, layer, x):
        wide = x.float().requires_grad_()
        expected = layer(x)
        with torch.autocast(x.device.type, torch.bfloat16):
            y = layer.float()(wide)
        y.sum().backward()
        assert torch.equal(y, expected) and wide.grad.dtype == torch.float32

    def test_the_gradient_is_that_of_the_decoded_weight(self, layer, x):
        upstream = tokens(17, 48, device=x.device)
        layer.bias.requires_grad_()
        layer(x.requires_grad_()).relu_().neg_()  # outputs can be changed in place
        layer(x).backward(upstream)
        assert error(x.grad, upstream.float() @ layer.weight.float()) < 2**-7
        assert torch.equal(layer.bias.grad, upstream.sum(0))

    def test_only_stored_tensors_are_saved_for_backward(self, layer, x):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            layer(x.requires_grad_())
        assert {id(one) for one in saved} == {id(one) for one in layer.tensors.values()}

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing_changes_nothing(self, name, x, reentrant):
        model, upstream = nl.quantize(mlp(x.device), name), tokens(17, 48, device=x.device)
        (expected,) = torch.autograd.grad(model(x.requires_grad_()), x, upstream)
        checkpoint(model, x, use_reentrant=reentrant).backward(upstream)
        assert torch.equal(x.grad, expected)

    @pytest.mark.parametrize("name", FAMILIES)
    def test_one_compiled_graph_serves_ten_batch_sizes(self, layer, device):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("inductor")
        fast = torch.compile(layer, fullgraph=True, backend=counter)
        for m in (1, 2, 3, 5, 8, 16, 17, 33, 64, 100):
            x = tokens(m, 2, 256, device=device).requires_grad_()
            upstream = tokens(m, 2, 48, device=device)
            ys = fast(x), layer(x)
            assert torch.equal(*ys)
            assert torch.equal(*(torch.autograd.grad(y, x, upstream)[0] for y in ys))
        assert 1 <= counter.frame_count <= 2


class TestAdapters:
    @pytest.fixture
    def adapted(self, name, device):
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=4, target_modules=["0", "2"], init_lora_weights=False)
        return get_peft_model(nl.quantize(mlp(device), name), config)

    def test_gradients_reach_the_earlier_adapter(self, adapted, x):
        adapted(x).float().square().sum().backward()
        trained = {key: one.grad for key, one in adapted.named_parameters() if one.requires_grad}
        assert len(trained) == 4 and all(gradient.any() for gradient in trained.values())

    @pytest.mark.parametrize(
        "merge",
        [nl.merge_lora, lambda model: model.merge_and_unload(safe_merge=True)],
        ids=["ours", "safe"],
    )
    def test_a_merged_layer_keeps_its_format(self, adapted, name, x, merge):
        before = adapted.get_base_model()[0]
        expected = before.get_base_layer().weight + before.get_delta_weight("default")
        unmerged = before(x)
        after = merge(adapted)[0]
        assert after.format.name == name
        assert error(after.weight, expected) < usual_error(name)
        assert error(after(x), unmerged) < usual_error(name)


class TestStructure:
    def test_conv1d_is_converted_and_tied_weights_are_listed(self, name, device):
        from transformers import GPT2Config, GPT2LMHeadModel

        config = GPT2Config(n_embd=256, n_layer=1, n_head=4, vocab_size=64, n_positions=8)
        model = GPT2LMHeadModel(config).eval().to(device)
        table = nl.plan(model, name).set_index("layer")
        assert (table.status == "converted").sum() == 4
        assert (table.bytes_after <= table.bytes_before).all()
        original = copy.deepcopy(model.transformer.h[0].mlp.c_fc)
        with pytest.warns(UserWarning, match=r"lm_head \(its weight is tied to transformer.wte"):
            nl.quantize(model, name)
        x = tokens(17, 256, device=device, dtype=torch.float32)
        assert error(model.transformer.h[0].mlp.c_fc(x), original(x)) < usual_error(name)
        assert model.lm_head.weight is model.transformer.wte.weight

    def test_a_module_that_reads_the_weight_works(self, name, device):
        original = nn.TransformerEncoderLayer(256, 4, 256, batch_first=True).eval().to(device)
        x = tokens(2, 5, 256, device=device, dtype=torch.float32)
        model = quantized(original, name)
        with torch.inference_mode():
            assert 0 < error(model(x), original(x)) < usual_error(name)
            inferred = model(x)
        assert error(model(x.requires_grad_()), inferred) < 0.2 * usual_error(name)

    @pytest.mark.parametrize("poison", [torch.nan, -torch.inf])
    def test_a_bad_weight_is_named_and_nothing_changes(self, name, device, poison):
        model = mlp(device)
        model[2].weight[3, 4] = poison
        with pytest.raises(ValueError, match="weight of 2 holds NaN or infinity"):
            nl.quantize(model, name)
        assert type(model[0]) is type(model[2]) is nn.Linear


class TestFiles:
    def test_a_checkpoint_fills_a_skeleton_bit_for_bit(self, name, x, tmp_path):
        model = nl.quantize(mlp(x.device), name)
        nl.save(model, tmp_path / "m.safetensors")
        for skeleton in (mlp("meta", torch.float32), mlp(x.device)):
            loaded = nl.load(skeleton, tmp_path / "m.safetensors").to(x.device)
            assert same_state(loaded, model) and torch.equal(loaded(x), model(x))

    def test_a_file_that_does_not_fit_changes_nothing(self, name, device, tmp_path):
        path, wrong = tmp_path / "m.safetensors", mlp(device)
        nl.save(nl.quantize(mlp(device), name), path)
        wrong[2] = dense(256, 64, device=device)
        before = copy.deepcopy(wrong)
        with pytest.raises(ValueError, match=r"m\.safetensors: it is for another model: layer '2'"):
            nl.load(wrong, path)
        path.write_bytes(path.read_bytes()[:-10])
        with pytest.raises(ValueError, match=r"m\.safetensors: truncated"):
            nl.load(wrong, path)
        assert same_state(wrong, before)
