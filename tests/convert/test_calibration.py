"""`nl.quantize(calibration=...)`, always judged on inputs that it has not seen."""

import copy
import threading

import pytest
import torch
from torch import nn

import hub_support
import narrowlab as nl
from narrowlab.convert import calibration
from narrowlab.convert.calibration import samples
from narrowlab.convert.calibration.grids import grid_of
from narrowlab.convert.calibration.rounding import column_order, round_weight
from narrowlab.formats.registry import BY_NAME
from narrowlab.nn import joinable
from narrowlab.nn.dense import weight_of
from narrowlab.nn.stored import outline
from support import NAMES, RowInt8, dense, error, quantized, same_state

F32 = torch.float32


def correlated(rows, k=64, seed=0):
    """A few directions hold most of the energy, as in a real model."""
    basis = torch.randn(k, k, generator=torch.Generator().manual_seed(k))
    spectrum = torch.arange(1, k + 1.0)[:, None] ** -1
    return torch.randn(rows, k, generator=torch.Generator().manual_seed(seed)) @ (spectrum * basis)


def calibrated(model, format, batches, **options):
    return nl.quantize(copy.deepcopy(model), format, calibration=batches, **options)


@torch.no_grad()
def gain(model, format, batches, x, **options):
    """The held-out error of the weights, as a share of that of rounding to nearest."""
    ours = calibrated(model, format, batches, **options)
    nearest = nl.quantize(copy.deepcopy(model), format, **options)
    return error(nl.dequantize(ours)(x), model(x)) / error(nl.dequantize(nearest)(x), model(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (dense(64, 64, dtype=F32, sigma=0.1) for _ in range(3))
        self.drop = nn.Dropout(0.5)

    def forward(self, x, gain=1.0):
        normed = nn.functional.rms_norm(x, (64,))
        x = x.clone()
        x += self.drop(self.down(input=self.gate(normed).sigmoid_() * self.up(normed) * gain))
        return x


class Tower(nn.Module):
    """With a skip connection around its blocks, and work between them."""

    def __init__(self, depth=3):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(depth)), dense(64, dtype=F32)
        self.eval()

    def forward(self, x, gain=1.0):
        y = x
        for block in self.blocks:
            y = 0.9 * block(y, gain=gain)
        return self.head(y + x)


BATCHES, HELD_OUT = correlated(1024).split(256), correlated(256, seed=1)


@pytest.mark.parametrize("name", [*NAMES, "convrot8+rotation=16"])
def test_every_format_gains_and_keeps_its_layout(name, device):
    layer = dense(200, 48, bias=False, device=device, dtype=F32)  # which every format must pad
    x, batches = correlated(256, 200, seed=1).to(device), correlated(2048, 200).split(1024)
    ours, nearest = calibrated(layer, name, batches), quantized(layer, name)
    assert outline(ours.tensors) == outline(nearest.tensors)
    assert not ours.format.why_damaged(ours.tensors)
    errors = [error(x @ one.decode().T, layer(x)) for one in (ours, nearest)]
    assert errors[0] < 0.7 * errors[1]
    assert error(ours(x), layer(x)) < 1.02 * error(nearest(x), layer(x))  # through its kernels


def test_the_rounding_is_that_of_gptq():
    """Against the textbook form, which inverts the Hessian of the columns that are left."""
    x, weight = correlated(2000, 288).double(), 30 * torch.randn(8, 288)
    hessian = x.T @ x + 100 * torch.eye(288)
    codes, _ = round_weight(weight, hessian.float(), grid_of(BY_NAME["w8a16"], 288, weight.device))
    order = column_order(hessian.diagonal(), 0)
    expected, inverse = weight.double()[:, order], hessian[order][:, order].inverse()
    for j in range(288):
        miss = expected[:, j] - expected[:, j].round().clamp(-127, 127)
        expected -= miss[:, None] * inverse[j] / inverse[j, j]
        inverse = inverse - inverse[:, j, None] * inverse[j] / inverse[j, j]
    assert torch.equal(codes[:, order], expected.round().float())


def test_a_layer_makes_up_for_those_before_it():
    model = nn.Sequential(dense(64, 256, dtype=F32), dense(256, 48, dtype=F32))
    coarse = calibrated(model, {"0": "codebook2"}, BATCHES)
    both = calibrated(model, {"0": "codebook2", "1": "w8a16"}, BATCHES)
    assert error(both(HELD_OUT), model(HELD_OUT)) < 0.8 * error(coarse(HELD_OUT), model(HELD_OUT))


def test_a_layer_makes_up_for_the_residual_that_it_is_added_to():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.branch = dense(64, 64, dtype=F32), dense(64, 64, dtype=F32)

        def forward(self, x):
            return self.first(x) + nn.functional.dropout(self.branch(2 * x), training=False)

    model = Model()
    coarse = calibrated(model, {"first": "codebook2"}, BATCHES)
    both = calibrated(model, {"first": "codebook2", "branch": "w8a16"}, BATCHES)
    assert error(both(HELD_OUT), model(HELD_OUT)) < 0.9 * error(coarse(HELD_OUT), model(HELD_OUT))


def test_every_way_to_give_the_same_batches_gives_the_same_model(monkeypatch):
    model = Tower()
    expected = calibrated(model, "w4a16", BATCHES)
    assert error(expected(HELD_OUT), model(HELD_OUT)) < 0.7 * error(
        quantized(model, "w4a16")(HELD_OUT), model(HELD_OUT)
    )
    for given in (
        iter(BATCHES),
        [(x, 1.0) for x in BATCHES],
        [{"x": x} for x in BATCHES],
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.cat(BATCHES)), 256),
        lambda given: [given(x) for x in BATCHES],
    ):
        assert same_state(calibrated(model, "w4a16", given), expected)
    own = copy.deepcopy(model).train()
    with torch.inference_mode():
        nl.quantize(own, "w4a16", calibration=lambda: [own(x) for x in BATCHES])
    assert same_state(own, expected) and own.blocks[0].drop.training
    assert same_state(calibrated(model, "w4a16", BATCHES, calibration_device="cpu"), expected)
    monkeypatch.setattr(calibration, "KEPT_BYTES", 10**6)  # room for one batch
    assert same_state(calibrated(model, "w4a16", BATCHES), expected)
    lone = calibrated(model, "w4a16", BATCHES[:1])
    assert all(
        same_state(calibrated(model, "w4a16", x), lone) for x in (BATCHES[0], {"x": BATCHES[0]})
    )


def test_each_layer_runs_about_once_in_each_model(monkeypatch):
    model, products = Tower(depth=6), []
    linear = nn.functional.linear
    monkeypatch.setattr(
        nn.functional, "linear", lambda *given: products.append(1) or linear(*given)
    )
    nl.quantize(model, "w8a16", calibration=BATCHES)
    assert len(products) == 2 * 19 * len(BATCHES)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1},
        {"stride": 2, "dilation": 2, "padding": (2, 1), "padding_mode": "reflect"},
        {"groups": 2, "padding": "same"},
    ],
)
def test_convolutions(options):
    def pictures(seed):
        smooth = correlated(4 * 36, 16, seed).view(4, 6, 6, 16).permute(0, 3, 1, 2)
        return nn.functional.interpolate(smooth, size=(14, 17), mode="bilinear")

    layer, x = nn.Conv2d(16, 24, 3, bias=False, **options), pictures(9)
    y = layer(x).detach().permute(0, 2, 3, 1).reshape(-1, 24)
    patches = samples.input_rows(layer, x, torch.arange(len(y))).view(len(y), layer.groups, -1)
    filters = weight_of(layer).view(layer.groups, -1, patches.shape[-1])
    assert error(torch.einsum("mgk,gnk->mgn", patches, filters).flatten(1), y) < 1e-5
    assert gain(layer, "w4a16", map(pictures, range(4)), x, convolutions=True) < 0.6


@pytest.mark.parametrize("kind", hub_support.MODELS)
def test_the_libraries_models(kind):
    model = hub_support.MODELS[kind]()
    options = {"exclude": "lm_head"} if kind != "flux" else {}
    ours = calibrated(model, "int4g32", hub_support.run, **options)
    nearest = nl.quantize(copy.deepcopy(model), "int4g32", **options)
    errors = [error(hub_support.run(one), hub_support.run(model)) for one in (ours, nearest)]
    assert errors[0] < 0.9 * errors[1]  # on its own inputs, as these weights are random


def test_a_kv_cache_is_not_filled_twice_and_joined_layers_stay_joinable():
    model, ids = hub_support.llama(), hub_support.IDS
    expected = calibrated(model, "w4a16", [ids])
    assert same_state(calibrated(model, "w4a16", [{"input_ids": ids, "use_cache": True}]), expected)
    query = expected.model.layers[0].self_attn.q_proj
    assert expected.config.use_cache and joinable.is_joinable(query.format, query.tensors)
    generated = calibrated(model, "w4a16", lambda one: one.generate(ids, max_new_tokens=3))
    assert error(generated(ids).logits, model(ids).logits) < 0.2


@pytest.mark.filterwarnings("error:sharing a tensor scale")
@pytest.mark.parametrize("layout", [{}, {"layout": "compressed-tensors"}])
def test_files_keep_the_calibrated_codes(layout, tmp_path):
    ids, left = hub_support.IDS, ["lm_head", "down_proj"]  # which an export could not pad
    model = calibrated(hub_support.llama(), "w4a16", [ids], exclude=left)
    nl.save(model, path := tmp_path / ("exported" if layout else "m.safetensors"), **layout)
    assert error(nl.load(hub_support.llama(), path)(ids).logits, model(ids).logits) < 1e-5


def test_torchs_own_encoder_does_not_hide_its_layers():
    model = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).eval()
    with pytest.warns(UserWarning, match=r"not calibrated: self_attn.out_proj \(the batches never"):
        nl.quantize(model, "w4a16", calibration=[x[None] for x in BATCHES])
    assert torch.backends.mha.get_fastpath_enabled()


def test_experts_get_other_tokens_in_the_quantized_model():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = dense(64, 3, bias=False, dtype=F32)
            self.experts = nn.ModuleList(dense(64, 64, dtype=F32) for _ in range(3))

        def forward(self, x):
            choice, y = self.router(x).argmax(-1), torch.zeros_like(x)
            for index in choice.unique().tolist():
                y[choice == index] = self.experts[index](x[choice == index])
            return y

    for model in (Routed(), nn.Sequential(Routed())):  # each expert a block, or all of them one
        routed = next(one for one in model.modules() if isinstance(one, Routed))
        ours = calibrated(model, "codebook3", correlated(1024).split(16))
        nearest = quantized(model, "codebook3")
        for at, expert in enumerate(routed.experts):
            name = next(name for name, one in model.named_modules() if one is expert)
            errors = [
                error(m.get_submodule(name)(HELD_OUT), expert(HELD_OUT)) for m in (ours, nearest)
            ]
            assert errors[0] < errors[1], at


def test_a_block_that_is_called_twice_is_calibrated_once():
    block = Block().eval()
    assert gain(nn.Sequential(block, block, Block().eval()), "w4a16", BATCHES, HELD_OUT) < 0.8


@pytest.mark.parametrize("name", ["w4a16", "int4g32", "convrotint4", "codebook4", "w8a8fp8"])
def test_poor_inputs_are_about_as_good_as_none(name):
    layer, x = dense(128, 64, bias=False, dtype=F32), torch.randn(512, 128)
    layer.weight[3] = 0
    half_dead, huge = x * (torch.arange(128) % 2), 1e12 * x
    for batch in (x[:1], x[:16], torch.zeros(4, 128), half_dead, x[:1].expand(512, -1), huge):
        most = 1.1 if batch.shape != (512, 128) or batch is huge else 1.5
        assert gain(layer, name, [batch, x[:0]], torch.randn(256, 128)) < most
    assert not calibrated(layer, name, [x]).weight[3].any()
    layer.weight.zero_()
    assert not calibrated(layer, name, [x]).weight.any()


@pytest.mark.parametrize("name", ["w4a16", "convrotint4", "codebook4"])
def test_channels_a_million_times_the_rest_leave_the_hessian_usable(name):
    layer, x = dense(1024, 32, bias=False, dtype=F32), torch.randn(8448, 1024)
    x[:, :3] = 1e6 * x[:, :1]
    assert gain(layer, name, x[:8192], x[8192:]) < 0.5


def test_the_progress_bar_counts_layers(monkeypatch, capsys):
    monkeypatch.setattr(calibration, "QUIET_S", 0)
    calibrated(Tower(), "w8a16", BATCHES[:1])
    assert "10/10" in capsys.readouterr().err


def test_layers_that_cannot_be_calibrated_are_rounded_and_named():
    model = Tower(depth=1)
    model.spare, model.table = dense(64, dtype=F32), nn.Embedding(10, 64)
    formats, said = {"*": "w4a16", "head": RowInt8()}, "not calibrated: head .mine chooses its own "
    with pytest.warns(UserWarning, match=said + r".*spare .the batches never.*table .its rows"):
        ours = calibrated(model, formats, BATCHES, embeddings=True)
    assert same_state(ours.spare, quantized(model.spare, "w4a16"))
    with pytest.warns(UserWarning, match="nothing was calibrated"):
        nl.quantize(ours, "w4a16", "blocks", calibration=BATCHES)


def _interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("given", "kind", "message"),
    [
        ({"calibration": []}, ValueError, "no batches"),
        ({"calibration": "some text"}, TypeError, "tokenize text first"),
        ({"calibration": ["some text"]}, TypeError, "tokenize text first"),
        ({"calibration": {"x": [1, 2]}}, TypeError, "dict with no tensor.*return_tensors"),
        ({"calibration": 5}, TypeError, "got int"),
        ({"calibration": lambda: None}, ValueError, "never called this Tower"),
        ({"calibration": [HELD_OUT, HELD_OUT * torch.nan]}, ValueError, "batch 1 holds NaN"),
        ({"calibration": [HELD_OUT / 0]}, ValueError, "input of blocks.0.gate holds NaN"),
        ({"calibration": [HELD_OUT[:0]]}, ValueError, "reach no layer"),
        ({"calibration": [HELD_OUT, HELD_OUT[:, :9]]}, RuntimeError, "calibration batch 1"),
        ({"calibration": [HELD_OUT, {"z": HELD_OUT}]}, TypeError, "calibration batch 1"),
        ({"calibration": BATCHES, "format": RowInt8()}, ValueError, "mine chooses its own"),
        ({"calibration_device": "cpu"}, ValueError, "without calibration"),
        ({"calibration": BATCHES, "hook": _interrupt}, KeyboardInterrupt, None),
    ],
)
def test_a_failure_names_its_cause_and_changes_nothing(given, kind, message):
    model, given = Tower().train(), {"format": "w4a16"} | given
    before, threads = copy.deepcopy(model), (threading.active_count(), torch.get_num_threads())
    if hook := given.pop("hook", None):
        model.blocks[2].up.register_forward_hook(hook)
    with pytest.raises(kind, match=message):
        nl.quantize(model, **given)
    assert same_state(model, before) and torch.is_grad_enabled()
    assert all(one.training and "forward" not in vars(one) for one in model.modules())
    assert torch.get_num_threads() == threads[1]
    assert not any(isinstance(one, calibration.Pass) for one in threading.enumerate())


def test_autocast_reaches_the_model():
    model = Tower()
    with torch.autocast("cpu", torch.bfloat16):
        assert gain(model, "w4a16", [x.bfloat16() for x in BATCHES], HELD_OUT.bfloat16()) < 0.7


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, torch.bfloat16])
def test_a_model_on_a_gpu(dtype):
    model, batches = Tower().to("cuda", dtype), [x.to(dtype) for x in BATCHES]
    assert gain(model, "w4a16", batches, HELD_OUT.to("cuda", dtype)) < 0.7
    assert same_state(*(calibrated(model, "w4a16", batches) for _ in range(2)))


@pytest.mark.gpu
def test_a_model_on_the_cpu_visits_the_gpu_one_block_at_a_time():
    model, seen = Tower(), set()

    def look(*_):
        seen.add(tuple(block.up.weight.is_cuda for block in model.blocks))

    expected, nearest = model(HELD_OUT), quantized(model, "w4a16")(HELD_OUT)
    hooks = [block.up.register_forward_hook(look) for block in model.blocks]
    nl.quantize(model, "w4a16", calibration=BATCHES, calibration_device="cuda")
    for hook in hooks:
        hook.remove()
    assert seen == {(True, False, False), (False, True, False), (False, False, True)}
    assert not any(one.is_cuda for one in model.parameters())
    assert error(model(HELD_OUT), expected) < 0.7 * error(nearest, expected)
