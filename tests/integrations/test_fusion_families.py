"""FLUX.1, FLUX.2, Qwen-Image and Wan, against diffusers' own blocks."""

import copy
import pickle
from contextlib import ExitStack

import diffusers
import pytest
import torch
from torch import nn

import narrowlab as nl
from families_support import FAMILIES, step, transformer, variant
from narrowlab.integrations.fusion import fusable_blocks
from narrowlab.integrations.fusion.diffusion.joint import concatenated
from narrowlab.ops.dispatch import FallbackWarning, trace
from support import error, tokens, with_slow

pytestmark = pytest.mark.filterwarnings(
    "error::narrowlab.ops.dispatch.FallbackWarning", "error:left unfused"
)

OPTIONS = {
    "flux": ["mask", "controlnet", "joined", "no prompt"],
    "flux2": ["mask", "joined"],
    "qwen": ["mask", "controlnet", "edit"],
    "wan": ["time by token", "image to video", "no cross norm", "joined"],
}
CASES = [(family, option) for family in FAMILIES for option in (None, *OPTIONS[family])]
MIXED = {"*": "convrot8", "to_k": "w8a8fp8", "add_v_proj": "w8a16", "to_out*": "convrotint6"}


def block_results(dense, others, option):
    """For each block, what it adds to the dense model's own input: there, and in the others."""
    found = []

    def compare(name, block, args, kwargs, _):
        blocks = [block, *(model.get_submodule(name) for model in others)]
        x = kwargs.get("hidden_states", args and args[0])
        text = kwargs.get("encoder_hidden_states")
        results = [one.forward(*args, **kwargs) for one in blocks]
        if isinstance(results[0], tuple):
            x, results = torch.cat([text, x], 1), [torch.cat(one, 1) for one in results]
        found.append([one.float() - x for one in results])

    with ExitStack() as hooks:
        for name, block in fusable_blocks(dense).items():
            hook = lambda *given, name=name: compare(name, *given)  # noqa: E731
            hooks.enter_context(block.register_forward_hook(hook, with_kwargs=True))
        step(dense, option)
    assert len(found) == 2
    return found


@pytest.mark.parametrize(("family", "option"), CASES)
def test_fused_blocks_compute_what_diffusers_does(family, option, device):
    # The producers' kernels are for 16-bit values.
    dtype, tolerance = (torch.float16, 4e-3) if device.type == "cuda" else (torch.float32, 1e-5)
    model = transformer(family, option).to(device, dtype)
    with trace() as ran:
        y = step(variant(model, fuse=True), option)
    assert {"norm_rope", "gated_residual"} <= ran.chosen.keys()
    assert error(y, step(model, option)) < tolerance


@pytest.mark.parametrize(
    ("family", "option", "format"),
    [
        *[(*case, "convrot8") for case in CASES],
        *[(one, None, name) for one in FAMILIES for name in ("convrotint4", "convrot4", "w4a16")],
        *[(one, None, MIXED) for one in FAMILIES if one != "wan"],
    ],
    ids=lambda one: "mixed" if one is MIXED else None,
)
def test_fusing_moves_a_block_less_than_its_format_does(family, option, format, device):
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    dense = transformer(family, option).to(device, dtype)
    others = variant(dense, format), variant(dense, format, fuse=True)
    for exact, plain, fused in block_results(dense, others, option):
        assert error(fused, plain) < error(plain, exact)
        assert error(fused, exact) < 1.1 * error(plain, exact)


@pytest.mark.parametrize("family", ["flux", "flux2", "qwen"])
def test_one_item_gives_what_it_gives_in_a_batch(family, device):
    """Its streams are joined by their products, and a batch's by `norm_rope`."""
    model = variant(transformer(family).to(device, torch.half), "convrot8", fuse=True)
    block, calls = model.transformer_blocks[0], []
    with block.register_forward_hook(lambda *given: calls.append(given[2:]), with_kwargs=True):
        step(model)
    ((given, expected),) = calls
    first = {key: one[:1] if torch.is_tensor(one) else one for key, one in given.items()}
    with torch.no_grad():
        for y, both in zip(block(**first), expected, strict=True):
            assert error(y, both[:1]) < 2e-3


@pytest.mark.parametrize("batch", [1, 2])
def test_only_neighbours_are_concatenated_with_no_copy(batch):
    x = tokens(batch, 9, 8)
    for first, second, is_shared in [
        (x[:, 1:3], x[:, 3:], True),
        (x[:, :3], x[:, 4:], False),
        (x[:, 3:], x[:, :3], False),
        (x[:, :3], x[:, 3::2], False),
        (x[:, :3], x.clone()[:, 3:], False),
    ]:
        whole = concatenated(first, second)
        assert torch.equal(whole, torch.cat([first, second], 1))
        assert (whole.data_ptr() == first.data_ptr()) == is_shared


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_no_further_from_fp32_when_fused(family, device):
    dense = transformer(family).to(device)
    narrow = copy.deepcopy(dense).bfloat16()
    plain, fused = (step(variant(narrow, "convrot8", fuse)) for fuse in (False, True))
    assert error(fused, step(dense)) < 1.1 * error(plain, step(dense))


@pytest.mark.parametrize("family", with_slow(FAMILIES, lambda one: one != "flux"))
def test_blocks_compile_whole_with_their_adapters_and_pickle(family, device):
    model = variant(transformer(family).to(device, torch.bfloat16), "convrot8", fuse=True)
    assert torch.equal(step(pickle.loads(pickle.dumps(model))), step(model))
    add_lora(model, "style")
    expected = step(model)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    with trace() as ran:
        assert torch.equal(step(model), expected)
    assert "joint_gemm" in ran.chosen


@pytest.mark.parametrize("family", FAMILIES)
def test_8_bit_attention_runs_inside_them(family, device):
    dense = transformer(family).to(device, torch.bfloat16)
    plain, fused = (
        nl.quantize_attention(variant(dense, fuse=fuse), min_tokens=0) for fuse in (False, True)
    )
    with trace() as ran:
        y = step(fused)
    assert {"attention", "norm_rope"} <= ran.chosen.keys() and error(y, step(plain)) < 0.03


def test_fp16_streams_are_clipped_as_diffusers_clips_them():
    model = transformer("flux").half()
    block = model.single_transformer_blocks[0]
    block.proj_out.bias.fill_(5e3)
    x, time = tokens(1, 5, 128).half().abs() + 6e4, tokens(1, 128).half()
    expected = torch.cat(block(x, x, time), 1)  # and with no rotary table
    y = torch.cat(nl.fuse(block)(x, x, time), 1)
    assert (expected == 65504).any() and error(y, expected) < 1e-2


def add_lora(model, name, rank=4, **options):
    import peft

    layers = [
        path
        for path, one in model.named_modules()
        if "blocks" in path and hasattr(one, "in_features") and "lora" not in path
        if not path.endswith("base_layer")
    ]
    config = peft.LoraConfig(r=rank, target_modules=layers, init_lora_weights=False, **options)
    torch.manual_seed(rank)
    model.add_adapter(config, name)
    model.requires_grad_(False).eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_loras_load_stack_change_strength_and_unload_with_no_new_quantizing(family, device):
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    dense = transformer(family).to(device, dtype)
    fused = variant(dense, "convrot8", fuse=True)
    stored = {key: one.clone() for key, one in fused.state_dict().items() if "codes" in key}
    without, before = step(fused), step(dense)
    for change in (
        lambda model: add_lora(model, "style"),
        lambda model: (add_lora(model, "face", 32), model.set_adapters(["style", "face"], [1, 2])),
        lambda model: model.set_adapters(["style", "face"], [-0.7, 0.3]),
        lambda model: model.delete_adapters("style"),
    ):
        for model in dense, fused:
            change(model)
            model.requires_grad_(False)
        # An adapter has the format's error, as it would if it were merged before quantizing.
        exact, merged = step(dense), copy.deepcopy(dense)
        merged.fuse_lora()
        merged.unload_lora()
        allowed = 1.2 * error(step(variant(merged.requires_grad_(False), "convrot8")), exact)
        assert error(step(fused), exact) < allowed < error(before, exact)
        before = exact
    fused.disable_lora()
    assert torch.equal(step(fused), without)
    fused.unload_lora()
    assert torch.equal(step(fused), without)
    assert stored and all(torch.equal(fused.state_dict()[key], stored[key]) for key in stored)


@pytest.mark.parametrize("family", FAMILIES)
def test_fusing_moves_a_block_less_than_its_format_does_under_a_lora(family):
    dense = transformer(family)
    add_lora(dense, "style", lora_alpha=2)  # about 0.3 of the size of the weights
    others = variant(dense, "convrot8"), variant(dense, "convrot8", fuse=True)
    for exact, plain, fused in block_results(dense, others, None):
        assert error(fused, plain) < error(plain, exact)


def test_a_plain_lora_is_part_of_the_product_and_any_other_is_called(monkeypatch):
    from peft.tuners.lora import Linear

    called, forward = [], Linear.forward
    monkeypatch.setattr(Linear, "forward", lambda self, x: called.append(self) or forward(self, x))
    for options, format, is_called in [
        ({}, "convrot8", False),
        ({"lora_bias": True}, "convrot8", True),
        ({"use_dora": True}, "convrot8", True),
        ({}, "w8a8fp8", True),
    ]:
        plain = variant(transformer("wan"), format)
        without = step(plain)
        add_lora(plain, "style", **options)
        fused = variant(plain, fuse=True)
        y = step(fused)
        assert (fused.blocks[0].attn1.to_q in called) == is_called
        assert error(y, step(plain)) < 0.2 * error(without, y)


def test_a_write_to_an_adapter_and_a_merge_both_show_at_once():
    model = variant(transformer("qwen"), "convrot8", fuse=True)
    without = step(model)
    add_lora(model, "style")
    adapted = step(model)
    merged = copy.deepcopy(model)
    merged.fuse_lora()
    assert error(step(merged), adapted) < 0.2 * error(without, adapted)
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            weight.data.zero_()  # as hot-swapping writes, unseen by autograd
    assert torch.equal(step(model), without)


def cached(model):
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1e9))


def offloaded(model):
    model.enable_group_offload(model.device, torch.device("cpu"), num_blocks_per_group=1)


@pytest.mark.parametrize("family", ["flux", "qwen", "wan"])
@pytest.mark.parametrize("hook", [cached, offloaded])
@pytest.mark.parametrize("hook_first", [False, True])
def test_the_hooks_of_diffusers_go_before_or_after_fusing(family, hook, hook_first, device):
    dense = transformer(family).to(device, torch.bfloat16)
    plain, fused = (variant(dense, "convrot8") for _ in range(2))
    exact = step(plain, seed=2)
    hook(plain)
    for change in (hook, nl.fuse) if hook_first else (nl.fuse, hook):
        change(fused)
    results = []
    for model in plain, fused:
        with trace() as ran, model.cache_context("cond"):
            results.append([step(model, seed=seed) for seed in (1, 2)][1])
    assert "joint_gemm" in ran.chosen and error(*results) < 0.02
    assert (error(results[1], exact) > 0.05) == (hook is cached)  # which skipped the second block


def test_offloading_each_leaf_runs_unfused_and_says_so():
    model = variant(transformer("flux"), "convrot8", fuse=True)
    expected = step(model)
    model.enable_group_offload(torch.device("cpu"), torch.device("cpu"), "leaf_level")
    with pytest.warns(FallbackWarning, match="has a hook"):
        assert error(step(model), expected) < 0.02


def test_a_block_is_fused_again_once_a_hook_on_its_attention_has_gone():
    model = variant(transformer("wan"), fuse=True)
    hooks = diffusers.hooks.HookRegistry.check_if_exists_or_initialize(model.blocks[0].attn1)
    hooks.register_hook(diffusers.hooks.ModelHook(), "mine")
    with pytest.warns(FallbackWarning, match="its attn1 has a hook"):
        expected = step(model)
    hooks.remove_hook("mine")
    assert error(step(model), expected) < 1e-5


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda one: setattr(one.attn, "norm_q", nn.LayerNorm(64)), "norm_q is an unusual"),
        (lambda one: setattr(one.ff.net[0], "approximate", "none"), "is an unusual GELU"),
        (lambda one: one.ff.net.insert(1, nn.ReLU()), "is an unusual ReLU"),
        (lambda one: setattr(one.attn, "processor", print), "a processor of its own"),
        (lambda one: setattr(one, "forward", print), "its forward has been replaced"),
    ],
)
def test_a_changed_block_is_left_and_listed(change, reason):
    model = transformer("flux")
    change(model.transformer_blocks[0])
    with pytest.warns(UserWarning, match=rf"left unfused: transformer_blocks\.0 \(.*{reason}"):
        nl.fuse(model)
    assert list(fusable_blocks(model)) == ["single_transformer_blocks.0"]


def test_a_norm_that_has_gained_weights_is_not_bypassed():
    model = transformer("flux")
    norm = model.transformer_blocks[0].norm2 = nn.LayerNorm(128).requires_grad_(False)
    norm.weight.normal_(), norm.bias.normal_()
    assert error(step(variant(model, fuse=True)), step(model)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_fused_step_peaks_no_higher(family):
    dense, peaks = transformer(family).to("cuda", torch.bfloat16), []
    for fuse in False, True:
        step(model := variant(dense, "convrot8", fuse), batch=64)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(model, batch=64)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] <= peaks[0]
