import pytest

from narrowlab.bench.parameters import ParameterError
from narrowlab.results import store
from narrowlab.results.schema import Result, Row
from narrowlab.studies import ffn
from narrowlab.views.report import draw


def test_the_full_study_has_sixty_blocks_and_sixteen_linears():
    parameters = ffn.Parameters.resolve(preset="full", device="cpu")
    ops = [case["op"] for case in ffn.cases_of(parameters)]
    assert (len(ops), ops.count("linear")) == (76, 16)


@pytest.mark.parametrize(
    ("given", "message"),
    [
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
