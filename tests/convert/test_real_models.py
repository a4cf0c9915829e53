"""Pretrained language models, which are downloaded from Hugging Face."""

import copy
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch

import narrowlab as nl
from narrowlab.nn.storage import resident_bytes

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:left unquantized")]

RELOAD = """
import sys, torch, narrowlab as nl
from transformers import AutoConfig, AutoModelForCausalLM

torch.set_num_threads(int(sys.argv[3]))
config = AutoConfig.from_pretrained(sys.argv[1])
with torch.device("meta"):
    skeleton = AutoModelForCausalLM.from_config(config).eval()
model = nl.load(skeleton, sys.argv[2] + "/m.safetensors")
ids, logits, state = torch.load(sys.argv[2] + "/expected.pt")
assert torch.equal(model(ids).logits, logits)
assert all(torch.equal(tensor, state.pop(key)) for key, tensor in model.state_dict().items())
assert not state
"""


@pytest.fixture(
    scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
)
def pretrained(request):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = " ".join((topics["execmodel"] + topics["types"]).split())  # Python's own manual
    ids = AutoTokenizer.from_pretrained(request.param)(text, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32)
    return model.eval().requires_grad_(False), ids[0, :4096].view(8, 1, 512)


def perplexity(model, windows):
    return float(torch.stack([model(ids, labels=ids).loss for ids in windows]).mean().exp())


def test_convrot8_keeps_perplexity_within_two_percent(pretrained):
    model, windows = pretrained
    before, after = (
        perplexity(model, windows),
        perplexity(nl.quantize(copy.deepcopy(model), "convrot8"), windows),
    )
    print(f"perplexity {before:.3f} -> {after:.3f}")
    assert after == pytest.approx(before, rel=0.02)


@pytest.mark.parametrize("name", ["convrot8", "convrotint4"])
def test_it_shrinks_generates_and_reloads_in_a_new_process(pretrained, name, tmp_path):
    original, ids = pretrained[0], pretrained[1][1, :, :24]
    model = nl.quantize(copy.deepcopy(original), name)
    assert resident_bytes(model) < 0.5 * resident_bytes(original)
    generated = model.generate(ids, min_new_tokens=8, max_new_tokens=8, do_sample=False)
    assert len(set(generated[0, 24:].tolist())) > 3
    nl.save(model, tmp_path / "m.safetensors")
    torch.save((ids, model(ids).logits, model.state_dict()), tmp_path / "expected.pt")
    arguments = original.name_or_path, tmp_path, str(torch.get_num_threads())
    subprocess.run([sys.executable, "-c", RELOAD, *arguments], check=True)


def test_a_lora_on_the_quantized_base_lowers_its_loss(pretrained):
    from peft import LoraConfig, get_peft_model

    base, ids = nl.quantize(copy.deepcopy(pretrained[0]), "convrot8"), pretrained[1][0, :, :64]
    model = get_peft_model(base, LoraConfig(r=8, task_type="CAUSAL_LM"))
    optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 3e-3)
    losses = []
    for _ in range(8):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    merged = nl.merge_lora(model)(ids, labels=ids).loss.item()
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, merged {merged:.3f}")
    assert max(losses[-1], merged) < 0.8 * losses[0]
