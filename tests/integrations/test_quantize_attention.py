"""`nl.quantize_attention` on small models of transformers' and diffusers' real classes."""

import copy
import pickle

import diffusers
import pytest
import torch
from torch.overrides import _get_current_function_mode_stack as function_modes

import narrowlab as nl
from hub_support import IDS, flux, llama, run_flux
from narrowlab.ops.dispatch import FallbackWarning, trace
from support import error
from zimage_support import transformer

pytestmark = pytest.mark.filterwarnings("error::narrowlab.ops.dispatch.FallbackWarning")


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def language_model(**options):
    return llama(head_dim=64, num_key_value_heads=1, initializer_range=0.1, **options)


def run_language(model):
    return model(IDS.to(model.device)).logits


def run_zimage(model):
    """Two pictures of different sizes, so that there is a mask."""
    generator = torch.Generator().manual_seed(0)
    shapes = (16, 1, 16, 16), (16, 1, 8, 16), (9, 64), (40, 64)
    parts = [torch.randn(one, generator=generator).to(model.device, model.dtype) for one in shapes]
    pictures = model(parts[:2], torch.tensor([0.3, 0.6], device=model.device), parts[2:])[0]
    return torch.cat([one.flatten() for one in pictures])


def wan():
    sizes = {"attention_head_dim": 64, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64}
    return diffusers.WanTransformer3DModel(num_attention_heads=2, num_layers=1, **sizes).eval()


def run_wan(model):
    video, text = torch.arange(2048.0).sin().view(1, 16, 2, 8, 8), torch.eye(32)[None, :5]
    return model(*(one.to(model.device) for one in (video, torch.ones(1), text))).sample


def is_quantized(model):
    with trace() as ran:
        model(IDS)
    return "attention" in ran.chosen


def test_a_layer_is_switched_under_a_hook_and_after_its_removal():
    hooks = diffusers.hooks.HookRegistry.check_if_exists_or_initialize
    model = language_model()
    hooks(layer := model.model.layers[0].self_attn).register_hook(diffusers.hooks.ModelHook(), "x")
    assert is_quantized(nl.quantize_attention(model, min_tokens=0))
    hooks(layer).remove_hook("x")
    assert is_quantized(model) and not is_quantized(nl.quantize_attention(model, None))


@pytest.mark.parametrize(
    ("make", "run", "listed"),
    [
        (language_model, run_language, "1 layer: model.layers.0.self_attn"),
        (flux, lambda model: run_flux(model, model.device), "2 layers: transformer_blocks.0.attn"),
        (wan, run_wan, "2 layers: blocks.0.attn1, blocks.0.attn2"),
        (transformer, run_zimage, "context_refiner.0.attention, layers.*.attention (2)"),
    ],
)
def test_a_model_is_switched_and_no_other(make, run, listed, device, capsys):
    other = make().to(device)
    model, expected = copy.deepcopy(other), run(other)
    assert nl.quantize_attention(model, min_tokens=0) is model
    assert listed in capsys.readouterr().out and "8-bit attention, pv=fp8" in repr(model)
    with_fp8 = error(run(model), expected)
    nl.quantize_attention(model, "bf16", min_tokens=0)
    assert 0 < error(run(model), expected) < with_fp8 < 0.05
    assert torch.equal(run(other), expected) and not function_modes()
    assert model.state_dict().keys() == other.state_dict().keys()
    assert torch.equal(run(nl.quantize_attention(model, None)), expected)
    assert list(map(type, model.modules())) == list(map(type, other.modules()))


@pytest.mark.parametrize("fuses_first", [False, True])
def test_fused_blocks_follow_and_compile_whole(device, fuses_first):
    model = nl.quantize(transformer().to(device, torch.bfloat16), "convrot8")
    expected = run_zimage(model)
    nl.fuse(nl.quantize_attention(nl.fuse(model) if fuses_first else model, min_tokens=0))
    with trace() as ran:
        assert error(result := run_zimage(model), expected) < 0.05
    assert {"attention", "gated_residual"} <= ran.chosen.keys()
    if fuses_first:
        torch.compiler.reset()
        model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
        assert torch.equal(run_zimage(model), result)


def test_an_unfused_model_compiles_whole(device):
    model = nl.quantize_attention(flux().to(device), min_tokens=0)
    expected = run_flux(model, device)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    with trace() as ran:
        assert error(run_flux(model, device), expected) < 1e-3
    assert "attention" in ran.chosen


@pytest.mark.parametrize("is_fused", [False, True])
def test_generate_quantizes_only_a_long_prompt(device, is_fused):
    model = language_model().to(device, torch.bfloat16)
    nl.quantize_attention(nl.fuse(model) if is_fused else model, min_tokens=8)
    for count in (7, 8):
        prompt = IDS[:, :count].to(device)
        with trace() as ran:
            model.generate(prompt, max_new_tokens=3)
        assert ("attention" in ran.chosen) == (count == 8)
        assert ("norm_rope" in ran.chosen) == is_fused


def test_short_calls_stay_dense():
    expected = run_language(model := language_model())
    assert torch.equal(run_language(nl.quantize_attention(model)), expected)


def test_copies_pickles_and_offloading_keep_it():
    from accelerate import cpu_offload

    model = nl.quantize_attention(language_model(), min_tokens=0)
    offloaded_first = cpu_offload(language_model(), torch.device("cpu"))
    for one in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        cpu_offload(model, torch.device("cpu")),
        nl.quantize_attention(offloaded_first, min_tokens=0),
    ):
        assert is_quantized(one)


def test_a_call_that_stays_dense_says_why():
    model = language_model(attention_dropout=0.5)
    padded = {"input_ids": IDS, "attention_mask": IDS > 2}
    expected = model(**padded).logits
    nl.quantize_attention(model, min_tokens=0)
    with pytest.warns(FallbackWarning, match="its mask has a row for each query"):
        assert torch.equal(model(**padded).logits, expected)
    with pytest.warns(FallbackWarning, match="it has dropout"):
        run_language(model.train())
    with pytest.warns(FallbackWarning, match="needs a gradient"), torch.enable_grad():
        assert run_language(model.eval()).requires_grad
    model.set_attn_implementation("eager")
    with pytest.warns(FallbackWarning, match="backend is not scaled_dot_product_attention"):
        run_language(model)


def test_layers_that_it_cannot_take_are_named():
    with pytest.raises(ValueError, match="self_attn, since its heads have 32 channels"):
        nl.quantize_attention(llama())
    with pytest.raises(ValueError, match=r"it is eager; call .*set_attn_implementation"):
        nl.quantize_attention(language_model(attn_implementation="eager"))
    with pytest.raises(ValueError, match="Linear has no attention"):
        nl.quantize_attention(torch.nn.Linear(4, 4))
    both = torch.nn.ModuleList([language_model(), torch.nn.MultiheadAttention(64, 1)])
    for options, message in [({"pv": "int8"}, "pv cannot be"), ({"min_tokens": "4k"}, "whole")]:
        with pytest.raises(ValueError, match=message):
            nl.quantize_attention(both, **options)
    with pytest.warns(UserWarning, match="stays dense in 1, since torch's MultiheadAttention"):
        nl.quantize_attention(both)


def test_an_interrupt_leaves_nothing_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = nl.quantize_attention(language_model())
    model.model.layers[0].self_attn.o_proj.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_language(model)
    assert not function_modes()
