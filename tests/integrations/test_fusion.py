import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import narrowlab as nl
from narrowlab.integrations.fusion import fusable_blocks
from narrowlab.ops.dispatch import FallbackWarning, trace
from support import error, same_state, tokens
from zimage_support import transformer

pytestmark = pytest.mark.filterwarnings("error::narrowlab.ops.dispatch.FallbackWarning")


def step(model, captions=(20,), omni=False):
    """Captions of different lengths bring a mask, and `omni` a modulation for each token."""
    generator = torch.Generator().manual_seed(1)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(model.device, model.dtype)

    x, texts = [draw(16, 1, 12, 10) for _ in captions], [draw(size, 64) for size in captions]
    t = torch.linspace(0.3, 0.6, len(captions), device=model.device)
    if omni:
        x, texts = [[draw(16, 1, 8, 8), one] for one in x], [[one, one] for one in texts]
        options = {"siglip_feats": [None] * len(x), "image_noise_mask": [[0, 1]] * len(x)}
        return torch.stack(model(x, t, texts, **options).sample)
    return torch.stack(model(x, t, texts).sample)


def variant(model, format=None, fuse=False):
    model = copy.deepcopy(model)
    model = nl.quantize(model, format, min_features=192, exclude="adaLN*") if format else model
    return nl.fuse(model) if fuse else model


@pytest.mark.parametrize("inputs", [{}, {"captions": (5, 40)}, {"captions": (5, 40), "omni": True}])
def test_fused_blocks_compute_what_diffusers_does(inputs, device):
    # The producers' kernels are for 16-bit values.
    dtype, tolerance = (torch.float16, 4e-3) if device.type == "cuda" else (torch.float32, 1e-4)
    model = transformer().to(device, dtype)
    with trace() as ran:
        y = step(variant(model, fuse=True), **inputs)
    assert {"norm_rope", "gated_residual"} <= ran.chosen.keys()
    assert error(y, step(model, **inputs)) < tolerance


@pytest.mark.parametrize("format", ["convrot8", "convrotint4", "convrot4", "w8a8fp8", "w4a16"])
def test_fusing_changes_less_than_the_format_does(format, device):
    model = transformer().to(device, torch.bfloat16)
    exact, plain, fused = (step(variant(model, *how)) for how in [(), (format,), (format, True)])
    assert error(fused, plain) < error(plain, exact)
    assert error(fused, exact) < 1.1 * error(plain, exact)


@pytest.mark.parametrize("format", [None, "convrot8"])
def test_it_runs_under_autocast_and_inference_mode(format, device):
    warnings.filterwarnings("ignore", ".* runs its PyTorch reference")  # for fp32, on a GPU
    dense = transformer().to(device)
    model = variant(dense, format, fuse=True).requires_grad_()
    with torch.inference_mode(), torch.autocast(device.type, torch.float16):
        y = step(model)
    assert error(y, step(dense)) < 0.03


def test_one_quantization_feeds_all_the_layers_that_can_share_it():
    model, seen = variant(transformer(), "convrot8", fuse=True), {}
    for name, layer in model.layers[0].named_modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(lambda _, x, name=name: seen.update({name: x[0]}))
    step(model)
    assert seen["attention.to_q"] is seen["attention.to_k"] is seen["attention.to_v"]
    assert seen["feed_forward.w1"] is seen["feed_forward.w3"]
    for name in ("attention.to_q", "feed_forward.w1", "feed_forward.w2"):
        assert seen[name].codes.dtype == torch.int8


def test_layers_that_want_different_inputs_are_given_floats():
    recipe = {"*": "convrot8", "to_k": "w8a8fp8", "w3": "qint8"}
    model = transformer()
    assert error(step(variant(model, recipe, fuse=True)), step(variant(model, recipe))) < 0.01


def test_it_goes_before_or_after_quantizing_and_loading(tmp_path):
    dense = transformer()
    model = variant(dense, "convrot8", fuse=True)
    assert same_state(model, variant(dense, "convrot8"))
    nl.save(model, path := tmp_path / "model.safetensors")
    for other in (
        variant(variant(dense, fuse=True), "convrot8", fuse=True),
        nl.load(nl.fuse(transformer()), path),
        pickle.loads(pickle.dumps(model)),
    ):
        assert torch.equal(step(other), step(model))


def test_diffusers_still_finds_the_blocks_and_compiles_each_whole(device):
    model = variant(transformer().to(device, torch.bfloat16), "convrot8", fuse=True)
    expected = step(model)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    with trace() as ran:
        assert torch.equal(step(model), expected)
    assert "gated_residual" in ran.chosen


@pytest.mark.gpu
def test_a_fused_block_replays_in_a_cuda_graph_on_new_input():
    block = variant(transformer().to("cuda", torch.bfloat16), "convrot8", fuse=True).layers[0]
    x, time = tokens(2, 96, 192, device="cuda"), tokens(2, 192, device="cuda")
    inputs = x, None, torch.randn(2, 96, 32, dtype=torch.complex64, device="cuda"), time
    block(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = block(*inputs)
    x.normal_()
    graph.replay()
    assert torch.equal(y, block(*inputs))


def test_an_adapter_trains_through_the_unfused_block_and_then_runs_fused():
    import peft

    model = variant(transformer(), "convrot8", fuse=True)
    without = step(model)
    model.add_adapter(peft.LoraConfig(target_modules=["to_q", "w2"], init_lora_weights=False))
    with pytest.warns(FallbackWarning, match="needs a gradient"):
        y = step(model)
    y.square().mean().backward()
    assert all(one.grad.any() for one in model.parameters() if one.requires_grad)
    with torch.no_grad():
        assert error(step(model), y) < 0.1 * error(without, y)


def test_a_hook_added_later_is_not_bypassed():
    model, calls = variant(transformer(), fuse=True), []
    model.layers[0].attention.register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(FallbackWarning, match="has a hook"):
        step(model)
    assert calls == [1]
    model.layers[0].compile(fullgraph=True, backend="eager")
    with pytest.warns(FallbackWarning, match="has a hook"):
        step(model)
    assert calls == [1, 1]


def test_an_unknown_block_is_left_alone_and_listed():
    model = transformer(n_layers=3)
    model.layers[0].__class__ = type("Mine", (type(model.layers[0]),), {})
    model.layers[1].attention.processor = lambda *_: None
    listed = r"layers\.0 \(Mine is not a known block\); layers\.1 \(its attention has a processor"
    with pytest.warns(UserWarning, match=listed):
        nl.fuse(model)
    assert ["fused" in block.extra_repr() for block in model.layers] == [False, False, True]
    assert len(fusable_blocks(model)) == 3


def test_a_model_with_nothing_to_fuse_says_so():
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=r"layers\.0"):
        nl.fuse(nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 1, 8), 1))
    with pytest.raises(ValueError, match="Linear has no blocks"):
        nl.fuse(nn.Linear(8, 8))
    with pytest.raises(TypeError, match="pass its transformer"):
        nl.fuse("a pipeline")
