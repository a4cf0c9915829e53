"""A study of the user's own."""

import gc
import math
import os
import pickle
import subprocess
import sys
import time
import weakref

import pandas as pd
import plotly.graph_objects as go
import pytest
import torch
from torch import nn

from narrowlab import bench, views
from narrowlab.bench import neighbours, state
from narrowlab.bench.case import UNCOPIED
from narrowlab.bench.runner import jobs, transport
from narrowlab.results import store
from support import RowInt8

QUICK = {"device": "cpu", "dtype": "fp32", "isolate": False, "cache": "warm"}
QUICK |= {"iterations": 3, "warmup": 0}


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(jobs, "measure_ceilings", lambda *_: {"copy_gb_s": 1e6, "tflops_16": 1e3})
    monkeypatch.setenv(store.ROOT_VARIABLE, str(tmp_path / "reports"))


def double(x):
    return 2 * x


def add(x):
    return x + x


@bench.study("Is it twice?", baseline=double)
def twice(case, contender, M, K=64):
    return bench.Timed(contender, case.randn(M, K))


def outcomes(report):
    return {row.contender: row.reason or row.status for row in report.result.rows}


def test_the_frame_has_a_row_a_measurement_also_from_the_stored_run():
    report = twice.run([add, torch.neg], M="8,1k", **QUICK)
    frame = report.frame()
    assert len(frame) == 8 and set(frame.contender) == {"double", "add", "control", "neg"}
    assert set(zip(frame.M, frame.K, strict=True)) == {(8, 64), (1024, 64)}
    ok, wrong = frame[frame.contender == "add"], frame[frame.contender == "neg"]
    assert list(wrong.status) == ["wrong"] * 2 and wrong.speedup.isna().all()
    assert list(ok.speedup) == pytest.approx(
        frame[frame.contender == "double"].median_us.values / ok.median_us.values, rel=1e-3
    )
    assert (ok.speedup_low <= ok.speedup).all() and (ok.speedup <= ok.speedup_high).all()
    assert list(ok.error) == [0, 0] and list(wrong.error) == pytest.approx([1.5, 1.5])
    pd.testing.assert_frame_equal(bench.load(report.path.parent).frame(), frame)


def test_each_way_to_be_wrong_is_caught_before_timing():
    calls = []

    def only_at_first(x):
        calls.append(1)
        return 2 * x if len(calls) == 1 else x

    def spoils_its_input(x):
        y = 2 * x
        x[0, 0] = y[0, 0] / 2 + 1e-6
        return y

    def inherits_freed_memory(x):
        y = torch.empty_like(x)
        return y if y.isnan().all() else y.copy_(2 * x)  # as if the allocator had left it there

    def declines(x):
        raise bench.Skipped("not today")

    contenders = {
        "nan": lambda x: x * math.nan,
        "shape": lambda x: 2 * x[:1],
        "nothing": lambda x: None,
        "in place": lambda x: x.mul_(2),
        **{f.__name__: f for f in (only_at_first, spoils_its_input, inherits_freed_memory)},
        "declines": declines,
        "last": add,
    }
    found = outcomes(twice.run(contenders, M=4, **QUICK))
    assert "is nan from" in found["nan"] and "is nan from" in found["inherits_freed_memory"]
    assert found["shape"] == "its output has shape (1, 64), and not (4, 64)"
    assert "must return a tensor" in found["nothing"]
    assert "is 1 from" in found["in place"] and "is 0.5 from" in found["only_at_first"]
    assert "overwrote its input" in found["spoils_its_input"]
    assert (found["declines"], found["last"]) == ("not today", "ok")


def test_cold_calls_rotate_through_arguments_and_modules_but_not_warm_ones(monkeypatch):
    monkeypatch.setattr("narrowlab.bench.timing.cache_bytes", lambda _: 1 << 18)
    seen, outside = set(), torch.ones(1)

    class Spy(nn.Linear):
        def forward(self, x, kept):
            seen.add((self.weight.data_ptr(), x.data_ptr(), kept.data_ptr(), x.stride()))
            return super().forward(x)

    @bench.study("Cold?")
    def cold(case, contender):
        layer, x = case.place(Spy(128, 128)), case.randn(128, 256)[:, ::2]
        if contender == "closure":
            return bench.Timed(lambda x: layer(x, outside), x)
        return bench.Timed(layer, x, bench.Warm(outside))

    entries = [bench.Entry("module", {})]
    (row,) = cold.run(["module"], entries=entries, **QUICK | {"cache": "cold"}).result.rows
    weights, inputs, kept, strides = map(set, zip(*seen, strict=True))
    assert len(weights) == row.metrics["copies"] == 6 <= len(inputs)
    assert len(kept) == 1 and strides == {(256, 2)} and UNCOPIED not in row.flags
    assert UNCOPIED in cold.run(["closure"], **QUICK).result.rows[0].flags


def test_no_call_records_gradients_and_no_expected_output_outlives_its_check():
    modes, expected = set(), []

    def spy(x):
        modes.add(torch.is_grad_enabled())
        return x + 0

    @bench.study("Lean?")
    def lean(case, contender):
        gc.collect()
        assert not any(one() is not None for one in expected)
        expected.append(weakref.ref(expect := (x := case.randn(4)).clone()))
        return bench.Timed(contender, x, expect=expect)

    assert set(outcomes(lean.run([spy], **QUICK)).values()) == {"ok"} and modes == {False}


def test_every_contender_draws_the_same_numbers_whatever_was_shared():
    def weights():
        return torch.randn(8)

    @bench.study("Same?")
    def same(case, contender):
        shared, own = case.shared(weights), case.randn(8)
        assert not torch.equal(shared, own)
        return bench.Timed(torch.add, shared, own, tolerance=0)

    before = torch.get_rng_state()
    assert set(outcomes(same.run("a, b", **QUICK)).values()) == {"ok"}
    assert torch.equal(torch.get_rng_state(), before)


def test_formats_are_contenders_too_and_rows_name_what_ran():
    @bench.study("Does int8 pay in my MLP?", baseline="bf16")
    def mlp(case, contender, M, K=256):
        dense, x = case.place(nn.Sequential(nn.Linear(K, K), nn.GELU())), case.randn(M, K)
        model = case.quantized(dense, contender)
        return bench.Timed(model, x, expect=dense(x), tolerance=0.08, flops=2 * M * K * K)

    report = mlp.run(["convrot8", "codebook1", "fp8", RowInt8()], M=32, **QUICK)
    frame = report.frame().set_index("contender")
    assert frame.status.to_dict() == dict.fromkeys(
        ["bf16", "convrot8", "mine", "control"], "ok"
    ) | {
        "codebook1": "wrong",
        "fp8": "skipped",
    }
    assert frame.impl["bf16"] == "aten.addmm" and not frame.emulated["convrot8"]
    assert 0.005 < frame.error["convrot8"] < 0.02


def test_compiled_and_cached_functions_and_torchs_operators_can_be_sent_to_the_worker():
    graphs = "narrowlab_test_graphs"

    def backend(graph, _):
        os.environ[graphs] = "1"
        return graph

    given = torch.compile(lambda x: torch.ops.aten.relu(x), backend=backend), torch.ops.aten.relu
    cell = {"__name__": "__main__"}
    exec("import functools\n@functools.cache\ndef relu(x): return x.relu()", cell)
    with state.preserved(torch.device("cpu")):
        for function in pickle.loads(transport.dumps([*given, cell["relu"]])):
            assert function(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
        assert graphs in os.environ  # so its options came along


def test_named_shapes_give_the_axes():
    frame = twice.run([], shapes="smoke, 32x16", **QUICK).frame()
    assert set(zip(frame.M, frame.K, strict=True)) == {(64, 256), (64, 32)}
    assert set(twice.run([], shapes="vla", M=3, **QUICK).frame().case) == {
        "M=3 K=1024",
        "M=3 K=4096",
    }


def test_axes_of_any_kind_are_read_as_typed():
    @bench.study("Any?")
    def anything(case, contender, dtype, scale, act):
        return bench.Timed(contender, scale * torch.ones(4, dtype=dtype))

    given = QUICK | {"dtype": [torch.float16, torch.float64], "scale": "0.5, 2k", "act": "gelu"}
    assert set(anything.run([add], **given).frame().case) == {
        f"{kind} scale={scale} gelu" for kind in ("float16", "float64") for scale in (0.5, 2048)
    }


@pytest.mark.parametrize(
    ("contenders", "given", "message"),
    [
        ([add], {"m": 4}, "no parameter 'm'; did you mean 'M'"),
        ([add], {}, "M: twice needs it"),
        ([add], {"M": 0}, "M: 0 is too small"),
        ([add], {"M": []}, "M: it is empty"),
        ([add], {"shapes": "ditt"}, "shapes: .*did you mean 'dit'"),
        ([lambda x: x, lambda x: x], {"M": 1}, "two are named '<lambda>'; give a dict"),
        ({"control": add}, {"M": 1}, "name none 'control'"),
        ({"double": add}, {"M": 1}, "the baseline's name"),
    ],
)
def test_a_mistake_stops_the_run_before_it_starts(contenders, given, message, tmp_path):
    with pytest.raises(bench.ParameterError, match=message):
        twice.run(contenders, **QUICK | given)
    assert not (tmp_path / "reports").exists()


def test_a_figure_of_the_users_own_joins_the_report_and_the_stored_result(tmp_path, open_offline):
    report = twice.run([add], M=[4, 8], **QUICK)
    for name in ("first", "</script><b>mine</b>"):  # the second replaces the first
        means = report.frame().groupby("contender")[["median_us"]].mean()
        report.add("Mine", go.Figure(go.Bar(x=[1], y=[2])), means, text=name)
    report.add("Sizes", views.lines(report.timed(), "Time", "M", "median_us"))
    with pytest.raises(TypeError, match="plotly figures and DataFrames, not str"):
        report.add("Text", "some")
    (tmp_path / "alone.json").write_bytes(report.path.with_name("result.json").read_bytes())
    bench.load(tmp_path / "alone.json").save(tmp_path / "again.html")
    for path in (report.path, tmp_path / "again.html"):
        page = open_offline(path)
        assert page.title().startswith("Is it twice?")
        assert (
            page.locator("#mine .trace").count()
            == page.locator("#mine td:text-is('add')").count()
            == 1
        )
        assert page.locator("#mine .note").inner_text() == "</script><b>mine</b>"
        assert page.locator("#sizes .trace").count() == 2


CELL = """
import torch
GAIN = {gain}
def helper(x):
    return x * GAIN
def mine(x):
    return helper(x) + {offset}
class Format:
    name = "format"
    def __call__(self, x):
        return x * {factor}
"""


@pytest.mark.parametrize(
    ("edit", "name"),
    [({"gain": 2.0001}, "mine"), ({"offset": 1e-9}, "mine"), ({"factor": 2.0001}, "format")],
)
def test_a_run_resumes_only_with_the_code_that_it_measured(edit, name):
    def run(**given):
        values = {"gain": 2, "offset": 0, "factor": 2} | given.pop("edit", {})
        source = "\n" * len(given) + CELL.format(**values)  # as if in another kernel's cell
        exec(compile(source, f"<cell {len(given)}>", "exec"), names := {"__name__": "__main__"})
        return twice.run([names["mine"], names["Format"]()], M=4, **QUICK | given)

    first = run()
    assert run(resume=first.path.parent).result.rows == first.result.rows
    with pytest.raises(bench.ParameterError, match=f"resume: {name} is not what that run measured"):
        run(resume=first.path.parent, edit=edit)


def test_an_interrupt_says_how_to_go_on_and_shows_no_traceback(capsys):
    def interrupts(x):
        if len(x) == 2:
            raise KeyboardInterrupt
        return 2 * x

    with pytest.raises(KeyboardInterrupt) as caught:
        twice.run([interrupts], M=[1, 2], **QUICK)
    (line,) = caught.value._render_traceback_()
    (folder,) = store.reports_root().iterdir()
    assert line.startswith("Interrupted after 3 rows") and f"resume = {str(folder)!r}" in line
    log = capsys.readouterr().out
    assert "twice: 3 of 6 rows\n" in log and "\r" not in log


@pytest.mark.parametrize(("others", "is_crowded"), [(0.1, False), (1.0, True)])
def test_a_report_warns_if_other_programs_took_its_cores(monkeypatch, others, is_crowded):
    monkeypatch.setattr(neighbours, "SHORTEST_S", 0)
    monkeypatch.setattr(neighbours.psutil, "cpu_count", torch.get_num_threads)
    monkeypatch.setattr(neighbours, "_others_seconds", lambda: others * time.monotonic())
    report = twice.run([add], M=4, **QUICK)
    assert any(one.startswith("Unreliable speeds: 3 rows") for one in report.warnings) == is_crowded


def test_the_time_of_another_program_is_counted():
    before = neighbours._others_seconds()
    spin = "import time\nwhile time.process_time() < 0.3: pass"
    subprocess.run([sys.executable, "-c", spin], check=True)
    assert neighbours._others_seconds() - before > 0.15
