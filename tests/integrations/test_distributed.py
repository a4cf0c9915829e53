"""DDP and FSDP2 on two ranks. One pair of processes runs every case, as starting one is slow."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import narrowlab as nl
from support import ROOT, dense, error

FORMATS = ["convrot8", "convrotint4", "w4a16", "codebook4"]
SHARDS_INTEGERS = torch.__version__ >= "2.14"  # 2.11 does not, and those between are untried


def measure(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh, seen = distributed.init_device_mesh("cpu", (2,)), {}
    for format in FORMATS:
        torch.manual_seed(0)
        layers = dense(256, 256, bias=False), nn.LayerNorm(256), dense(256, 256), dense(256, 37)
        model = nl.quantize(nn.Sequential(nn.LayerNorm(256), *layers).float(), format)
        x, plain = torch.randn(4, 256), copy.deepcopy(model)
        (expected := plain(x)).square().sum().backward()

        replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
        versions = [one._version for one in replicated.module[1].tensors.values()]
        for _ in range(2):
            replicated.zero_grad()
            replicated(x).square().sum().backward()
        untouched = versions == [one._version for one in replicated.module[1].tensors.values()]

        seen[format] = {
            "buffers": len(list(plain.buffers())),
            "untouched": untouched,
            "ddp_gradient": error(replicated.module[0].weight.grad, plain[0].weight.grad),
        }
        whole = sum(one.nbytes for one in model.parameters())
        for module in (model[1], model[3], model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        (y := model(x)).square().sum().backward()
        held = sum(getattr(one, "_local_tensor", one).nbytes for one in model.parameters())
        seen[format] |= {
            "share": held / whole,
            "fsdp_output": error(y, expected),
            "fsdp_gradient": error(model[0].weight.grad.full_tensor(), plain[0].weight.grad),
        }
        if not SHARDS_INTEGERS:
            continue
        refusals = []
        for action in (nl.dequantize, lambda model: nl.save(model, f"{folder}/m.safetensors")):
            try:
                action(model)
            except ValueError as refusal:
                refusals.append(str(refusal))
        narrow = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        rounded, spared = copy.deepcopy(plain[3]), copy.deepcopy(plain[3])
        scales = {one for one in spared.tensors.values() if one.dtype == torch.float32}
        fully_shard(spared, mesh=mesh, mp_policy=narrow, ignored_params=scales)
        try:
            fully_shard(rounded, mesh=mesh, mp_policy=narrow)(x)
        except (ValueError, RuntimeError) as refusal:
            refusals.append(str(refusal))
        seen[format] |= {
            "spared_output": error(spared(x), plain[3].bfloat16()(x.bfloat16())),
            "refusals": refusals,
        }
    distributed.destroy_process_group()
    print(json.dumps(seen))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    start = f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r}); import runpy; "
    start += f"runpy.run_path({__file__!r})['measure'](int(sys.argv[1]), {str(folder)!r})"
    options = {"stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", start, rank], **options) for rank in "01"]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.xdist_group("two ranks")
@pytest.mark.parametrize("format", FORMATS)
class TestTwoRanks:
    def test_ddp_does_not_broadcast_the_weights_again(self, ranks, format):
        for seen in (rank[format] for rank in ranks):
            assert seen["buffers"] == 0 and seen["untouched"] and seen["ddp_gradient"] < 1e-6

    def test_fsdp2_changes_no_result(self, ranks, format):
        for seen in (rank[format] for rank in ranks):
            assert seen["fsdp_output"] == 0 and seen["fsdp_gradient"] < 1e-6

    @pytest.mark.skipif(not SHARDS_INTEGERS, reason="this FSDP2 takes only float parameters")
    def test_fsdp2_leaves_half_on_each(self, ranks, format):
        for seen in (rank[format] for rank in ranks):
            assert seen["share"] == pytest.approx(0.5, abs=0.01)
            dequantizing, saving, rounding = seen["refusals"]
            assert "sharded" in dequantizing and "sharded" in saving and "bfloat16" in rounding
            assert seen["spared_output"] == 0
