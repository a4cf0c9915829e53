"""`generate` of a fused language model, against transformers' own."""

import copy
import gc
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import narrowlab as nl
from narrowlab.integrations.fusion.language import session
from narrowlab.integrations.fusion.language.limits import cache_in
from narrowlab.ops.dispatch import FallbackWarning, trace
from support import RowInt8, error

pytestmark = pytest.mark.filterwarnings("error::narrowlab.ops.dispatch.FallbackWarning")

SIZES = {"vocab_size": 300, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
SOME_SLIDE = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
FAMILIES = {
    "Llama": {"attention_bias": True, "mlp_bias": True},
    "Mistral": {"sliding_window": 14},
    "Qwen2": SOME_SLIDE | {"tie_word_embeddings": True},
    "Qwen3": SOME_SLIDE | {"head_dim": 128},
    "Mixtral": {"sliding_window": 14, "num_local_experts": 4},
    "Qwen3Moe": EXPERTS | {"mlp_only_layers": [0]},
}
MIXED = {"*q_proj": "w8a16", "*up_proj": "int4g64", "*o_proj": "convrot8", "*_proj": "w4a16"}
ALL = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def build(device, family="Llama", dtype=None, **options):
    if device != "cpu" and family in ("Mixtral", "Qwen3Moe"):
        # All the experts, since a choice that 16 bits flip would swamp every other error.
        options["num_experts_per_tok"] = 4 if family == "Mixtral" else 8
    config = getattr(transformers, f"{family}Config")(
        **SIZES | FAMILIES[family] | options, eos_token_id=None, pad_token_id=0
    )
    model = getattr(transformers, f"{family}ForCausalLM")(config).requires_grad_(False)
    for one in model.parameters():  # so that gains, biases and positions all matter
        one.normal_(0, 0.06) if one.ndim > 1 else one.add_(torch.randn_like(one) / 4)
    return model.to(device, dtype or (torch.float32 if device == "cpu" else torch.bfloat16)).eval()


def pair(device="cpu", *arguments, **options):
    plain = build(str(device), *arguments, **options)
    return plain, nl.fuse(copy.deepcopy(plain))


def prompt(device="cpu", padding=(0,), count=11):
    mask = torch.arange(count) >= torch.tensor(padding)[:, None]
    ids = torch.randint(1, 300, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def cache_of(output):
    return cache_in(output)[1]


def assert_logits_agree(plain, fused, inputs, steps=12):
    """At every step, no further from fp32 than twice what transformers' own rounding gives."""
    found = fused.generate(**inputs, max_new_tokens=steps, **ALL)
    count = inputs["input_ids"].shape[1]

    def follow(ids, scores):
        return scores.scatter(1, found.sequences[:, ids.shape[1], None], torch.inf)

    def logits_of(model):
        return model.generate(
            **inputs, max_new_tokens=steps, logits_processor=[follow], **ALL
        ).logits

    assert found.sequences.shape[1] == count + steps
    with trace(reference_only=True):
        exact = logits_of(copy.deepcopy(plain).float())
    rounding = max(map(error, logits_of(plain), exact))
    assert max(map(error, found.logits, exact)) <= 2 * rounding + 1e-5


@pytest.mark.parametrize("padding", [(0,), (0, 4, 10)])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_same_logits_at_every_step(family, padding, device):
    assert_logits_agree(*pair(device, family), prompt(device, padding))


@pytest.mark.parametrize("format", ["w4a16", "int4g128", "w8a16", MIXED], ids=str)
def test_any_format_before_or_after_fusing(format, device):
    plain, fused = pair(device, intermediate_size=352)  # which int4g128 pads
    fused.generate(**prompt(device), max_new_tokens=3)
    for model in plain, fused:
        nl.quantize(model, format, embeddings=format == "w8a16")
    assert_logits_agree(plain, fused, prompt(device))


@pytest.mark.parametrize("format", ["w4a16", "int4g128", {"gate_up_proj": "w8a16"}], ids=str)
@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe"])
def test_quantized_experts(family, format, device):
    plain, fused = pair(device, family, norm_topk_prob=True)
    for model in plain, fused:
        nl.quantize(model, format)
    assert_logits_agree(plain, fused, prompt(device, (0, 3)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "dtype"), [(16, torch.bfloat16), (19, torch.bfloat16), (2, torch.float16)]
)
def test_larger_batches_and_fp16(batch, dtype):
    plain = nl.quantize(build("cuda", dtype=dtype), "int4g128", exclude="lm_head")
    inputs = prompt("cuda", [one % 5 for one in range(batch)])
    assert_logits_agree(plain, nl.fuse(copy.deepcopy(plain)), inputs)


@pytest.mark.gpu
def test_a_step_is_five_launches_a_layer_and_then_only_replays():
    fused = nl.fuse(nl.quantize(build("cuda"), "w4a16", exclude="lm_head"))
    inputs = prompt("cuda", count=40)

    def calls(steps):
        with trace(keep_runs=True) as ran:
            fused.generate(**inputs, max_new_tokens=steps)
        return len(ran.runs)

    of_prompt = calls(1)
    assert calls(9) == of_prompt + 2 * (5 * 2 + 1)  # once eagerly, and once into the graph
    assert calls(9) == of_prompt


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear"},
        {"rope_type": "dynamic"},
        {"rope_type": "yarn", "original_max_position_embeddings": 4},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [3.0] * 32},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rope_past_its_original_length(rope, device):
    rope = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 15} | rope
    models = pair(device, max_position_embeddings=16, rope_parameters=rope)
    assert_logits_agree(*models, prompt(device, (0, 3)))


def test_later_calls_have_other_lengths_and_the_cache_grows(device, monkeypatch):
    monkeypatch.setattr(session, "AHEAD", 4)
    monkeypatch.setattr(session, "ROUND", 8)
    plain, fused = pair(device)
    for padding, count, steps in [((0,), 11, 22), ((2,), 17, 3), ((0,), 1, 6), ((1, 0), 9, 5)]:
        with torch.inference_mode(steps == 22):
            assert_logits_agree(plain, fused, prompt(device, padding, count), steps)


def test_a_replaced_weight_is_not_served_by_the_old_graph(device):
    plain, fused = pair(device)
    fused.generate(**prompt(device), max_new_tokens=4)
    old = fused.lm_head.weight
    fused.lm_head.weight = plain.lm_head.weight = torch.nn.Parameter(old.flip(0), False)
    assert_logits_agree(plain, fused, prompt(device))


class Recorder:
    """A streamer, and a stopping criterion."""

    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")

    def __call__(self, ids, scores):
        self.seen.append((ids.shape[1], len(scores)))
        return ids[:, -1] % 5 == 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": [3]},
        {"eos_token_id": list(range(1, 300, 4)), "min_new_tokens": 3},
    ],
    ids=["greedy", "sampled", "processors", "eos"],
)
def test_a_caller_sees_all_that_the_ordinary_loop_shows(options, device):
    # For fp32 on a GPU. In some versions of pytest, a mark would lose to the module's.
    warnings.filterwarnings("ignore", ".* runs its PyTorch reference")
    inputs, seen = prompt(device, (0, 5)), []
    for model in pair(device, "Mistral", torch.float32):
        torch.manual_seed(1)
        recorder = Recorder()
        watching = {"streamer": recorder, "stopping_criteria": [recorder]}
        output = model.generate(**inputs, max_new_tokens=40, **watching, **ALL, **options)
        seen.append((output, recorder.seen, torch.rand(1, device=device)))
    (expected, *rest), (found, *found_rest) = seen
    assert torch.equal(found.sequences, expected.sequences) and found_rest == rest
    assert 12 < found.sequences.shape[1] < 51 and type(found) is type(expected)
    torch.testing.assert_close(found.scores, expected.scores, atol=1e-3, rtol=0)
    assert cache_of(found).get_seq_length() == cache_of(expected).get_seq_length()
    for ours, theirs in zip(cache_of(found).layers, cache_of(expected).layers, strict=True):
        assert error(ours.keys[0], theirs.keys[0]) < 1e-4


def test_embeddings_serve_as_a_prompt_and_a_returned_cache_goes_on():
    plain, fused = pair()
    inputs = {"inputs_embeds": torch.randn(2, 5, 256), "max_new_tokens": 6}
    assert torch.equal(fused.generate(**inputs), plain.generate(**inputs))

    inputs = prompt()
    first = fused.generate(**inputs, max_new_tokens=4, return_dict_in_generate=True)
    fused.generate(**prompt(), max_new_tokens=4)  # which must not write to that cache
    with pytest.warns(FallbackWarning, match="it is given a cache"):
        rest = fused.generate(first.sequences, **dict([cache_in(first)]), max_new_tokens=5)
    assert torch.equal(rest, plain.generate(**inputs, max_new_tokens=9))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "searches beams"),
        ({"prompt_lookup_num_tokens": 2}, "guessed tokens"),
        ({"use_cache": False}, "use_cache is off"),
        ({"cache_implementation": "static"}, "cache_implementation is set"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"attention_mask": torch.tensor([[1, 0] + [1] * 9])}, "more than padding on the left"),
    ],
)
def test_the_rest_takes_the_ordinary_path_and_says_so_once(options, reason):
    (plain, fused), inputs = pair(), prompt() | {"max_new_tokens": 4}
    with pytest.warns(FallbackWarning, match=reason):
        fused.generate(**inputs | options)
    for given in inputs | options, inputs:
        assert torch.equal(fused.generate(**given)[0], plain.generate(**given)[0])
    assert fused in session.idle


def test_hooks_adapters_and_unknown_formats_are_not_passed_by():
    import peft

    (plain, fused), inputs, calls = pair(), prompt() | {"max_new_tokens": 3}, []
    hook = fused.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(FallbackWarning, match="a Linear in it has a hook"):
        fused.generate(**inputs)
    assert len(calls) == 3
    hook.remove()
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(fused, config)
    with pytest.warns(FallbackWarning, match=r"it holds a peft\."):
        expected = adapted.generate(**inputs)
    assert torch.equal(adapted.merge_and_unload().generate(**inputs), expected)
    with pytest.warns(UserWarning, match=r"LlamaForCausalLM \(it has layers in mine\)"):
        nl.fuse(nl.quantize(plain, RowInt8()))


def test_an_attention_function_of_ones_own_is_not_passed_by():
    transformers.AttentionInterface.register("silent", lambda _, q, *a, **k: (0 * q, None))
    plain, fused = pair()
    for model in plain, fused:
        model.set_attn_implementation("silent")
    inputs = prompt() | {"max_new_tokens": 3}
    with pytest.warns(FallbackWarning, match="its attention is silent"):
        assert torch.equal(fused.generate(**inputs), plain.generate(**inputs))


def test_a_quantized_one_goes_through_either_kind_of_checkpoint(tmp_path):
    (plain, fused), inputs = pair(), prompt() | {"max_new_tokens": 4}
    expected = nl.quantize(fused, "w4a16", exclude="lm_head").generate(**inputs)
    nl.save(fused, tmp_path / "one.safetensors")
    fused.save_pretrained(tmp_path)
    loaded = nl.fuse(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    for other in loaded, nl.load(nl.fuse(plain), tmp_path / "one.safetensors"):
        assert torch.equal(other.generate(**inputs), expected) and other in session.idle
    loaded.save_pretrained(tmp_path / "again")


def test_it_is_copied_saved_and_freed_as_any_model(tmp_path):
    (plain, fused), inputs = pair(), prompt() | {"max_new_tokens": 4}
    expected = fused.generate(**inputs)
    assert fused.state_dict().keys() == plain.state_dict().keys()
    fused.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for other in loaded, nl.fuse(copy.deepcopy(fused)), pickle.loads(pickle.dumps(fused)):
        assert torch.equal(other.generate(**inputs), expected)

    held = weakref.ref(session.idle[fused].cache)
    fused.float()
    assert held() is None
    fused.generate(**inputs)
    held = weakref.ref(session.idle[fused].cache)
    del fused
    gc.collect()
    assert held() is None


def test_threads_do_not_share_a_cache():
    (plain, fused), prompts = pair(), [prompt() | {"max_new_tokens": 15} for _ in range(4)]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda one: fused.generate(**one), prompts))
    assert all(map(torch.equal, found, [plain.generate(**one) for one in prompts]))


@pytest.mark.slow
def test_smollm2_gives_the_same_greedy_tokens_in_fp32():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = ["The history of the bicycle begins", "Here is how to bake bread at home. First, we"]
    inputs = {**tokenizer(texts, padding=True, return_tensors="pt"), "max_new_tokens": 100}
    for format in None, "w4a16":
        plain = nl.quantize(model, format, exclude="lm_head") if format else model
        fused = nl.fuse(copy.deepcopy(plain))
        assert torch.equal(fused.generate(**inputs), plain.generate(**inputs))
    stopping = {"stop_strings": ["."], "tokenizer": tokenizer}
    assert torch.equal(fused.generate(**inputs, **stopping), plain.generate(**inputs, **stopping))
