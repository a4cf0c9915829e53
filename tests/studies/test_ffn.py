import pytest

from narrowlab.bench.parameters import ParameterError
from narrowlab.results import store
from narrowlab.results.schema import Result, Row
from narrowlab.studies import ffn
from narrowlab.views.report import draw


def test_the_full_study_has_sixty_blocks_and_sweeps_three_layers():
    parameters = ffn.Parameters.resolve(preset="full", device="cpu")
    cases = ffn.cases_of(parameters)
    assert sum(case["op"] not in ("linear", "experts") for case in cases) == 60
    swept = {(case["K"], case["N"]) for case in cases if case["M"] == 4096 and "H" not in case}
    assert swept == {(4096, 14336), (14336, 4096), (4096, 4096)}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"experts": "8x16x256x128"}, "experts: .* how many of them a token takes"),
        ({"shapes": "experts", "experts": "1000000, 8, 4k, 4k"}, "experts: the run needs about"),
        ({"bits": 3}, "bits: 3 is unknown|bits: '3' is unknown"),
        ({"activations": "swilgu"}, "did you mean 'swiglu'"),
        ({"shapes": "100x64"}, "nearest valid value is 96"),
        ({"shapes": "llm", "M": 10**9}, r"M: .* try M=\d+"),
    ],
)
def test_bad_parameters_are_named(given, message):
    with pytest.raises(ParameterError, match=message):
        ffn.Parameters.resolve(**given)


@pytest.mark.parametrize(
    ("times", "reason"),
    [
        ({"auto": 10.4, "mma": 10, "tinygemm": 5}, None),
        ({"auto": 10.6, "mma": 11, "simt": 10}, "6.0% slower than simt"),
        ({"auto": 14.9, "mma": 14.9}, "only 1.01× compiled bf16"),
        ({"mma": 10}, "auto was not measured"),
    ],
)
def test_auto_must_be_near_our_best_and_ahead_of_the_better_baseline(times, reason):
    entries = [
        *((name, False, time) for name, time in times.items()),
        ("bf16", False, 20),
        ("bf16", True, 15),
    ]
    rows = [
        Row(
            case={"op": "linear", "bits": 4, "M": 1, "K": 64, "N": 64},
            contender=name,
            mode={"compiled": flag, "clock": "device"},
            metrics={"median_us": time},
            samples_us=[time],
        )
        for name, flag, time in entries
    ]
    result = Result(study="ffn", complete=True, parameters={}, environment={}, rows=rows)
    (row,) = draw(result)["qualification"].parts[0].rows
    assert row[1] == (f"rejected: {reason}" if reason else "accepted")


def test_the_finding_names_the_sizes_at_which_each_width_wins_and_loses():
    gains = {1: 3.5, 4: 3.2, 16: 2.5, 64: 1.4, 128: 1.1, 256: 0.95, 1024: 0.8, 4096: 0.9}
    rows = [
        Row(
            case={"op": "linear", "bits": 4, "M": m, "K": k, "N": 64},
            contender=name,
            mode={"compiled": False, "clock": "device"},
            metrics={"median_us": time, "rel_error": error},
            samples_us=[time] * 3,
        )
        for m, gain in gains.items()
        for k, share in ((64, 1), (128, 0.9 if m == 128 else 1))
        for name, time, error in (("bf16", 10 * gain * share, 0), ("auto", 10, 0.15))
    ]
    about = {"parameters": {}, "environment": {"device": "H100"}, "definitions": {"code": "1"}}
    report = draw(Result(study="ffn", complete=True, rows=rows, **about))
    assert report.finding.startswith(
        "On H100, in device time, w4a16 runs at 1.40× to 3.50× bf16 at M = 1 to 64, 0.99× to 1.10× "
        "at M = 128, 0.80× to 0.95× at M = 256 to 4096, with 15% output error and 4.5 bits"
    )
    assert not any("too low" in one for one in report.warnings)
    old = draw(report.result.model_copy(update={"definitions": {}}))
    assert old.warnings[0].startswith("Errors too low")


def test_the_sweep_says_where_each_format_pays_by_its_mean_over_the_layers():
    gains = {
        "auto": [3, 2, 1.01, 0.9, 0.9],
        "convrotint4": [0.9, 1.5, 1, 1.4, 1.6],
        "humming_int4": [2, 1, 1, 0.9, 0.5],
        "codebook4": [1] * 5,
        "bf16": [1] * 5,
    }
    rows = [
        Row(
            case={"op": "linear", "bits": 4, "M": m, "K": k, "N": 64},
            contender=name,
            mode={"compiled": False, "clock": "device"},
            metrics={"median_us": (time := 10 * (skew if name == "bf16" else 1) / gain)},
            samples_us=[time] * 3,
        )
        for name, by_size in gains.items()
        for m, gain in zip((1, 16, 128, 512, 4096), by_size, strict=True)
        for k, skew in ((64, 2), (128, 0.5))
    ]
    report = draw(Result(study="ffn", complete=True, parameters={}, environment={}, rows=rows))
    assert {row[0]: row[1] for row in report["batch"].parts[1].rows} == {
        "w4a16": "1 to 16",
        "convrotint4": "16, 512 to 4096",
        "humming_int4": "1",
        "codebook4": "none",
    }
    leads = {row[0]: row[1:] for row in report["peers"].parts[0].rows}
    assert list(leads["w4a16"]) == pytest.approx([1.5, 2, 1.01, 1, 1.8])


def test_experts_are_timed_beside_transformers_own_for_both_routings(tmp_path):
    options = {"device": "cpu", "shapes": "experts", "experts": "16×2×128×64", "M": 8, "bits": 4}
    options |= {"cache": "warm", "iterations": 1, "isolate": False, "out": tmp_path}
    report = ffn.run(ffn.Parameters.resolve(**options))
    rows = report.frame()
    assert set(rows.status) == {"ok"} and "evenly routed experts run" in report.finding
    assert set(rows.contender) >= {"bf16", "w4a16", "int4g128", "convrot8"}
    read = rows[rows.contender == "bf16"].groupby("routing").bytes_read.first() / (6 * 128 * 64)
    assert 2 <= read["skewed"] < read["even"] <= 16
    assert len(report["experts"].parts[1].rows) == 8


def test_strict_fails_after_the_report_is_written(tmp_path):
    """The baseline is missing from the stored run, so the verdict does not depend on any timing."""
    options = {"device": "cpu", "shapes": "64x64", "bits": "W8", "M": 1, "cache": "warm"}
    result = ffn.run(ffn.Parameters.resolve(**options, isolate=False, out=tmp_path / "a")).result
    result.rows = [row for row in result.rows if row.contender != "bf16"]
    store.write(result, tmp_path)
    with pytest.raises(
        RuntimeError, match=r"fails on 1 of 1 cases: linear bits=8 1×64→64 is rejected: bf16"
    ):
        ffn.run(ffn.Parameters.resolve(replay=tmp_path, strict="yes", out=tmp_path / "b"))
    assert "rejected: bf16 was not measured" in (tmp_path / "b" / "report.html").read_text()
