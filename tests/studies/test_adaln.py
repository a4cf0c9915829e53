import pytest

from narrowlab.bench.parameters import ParameterError
from narrowlab.results import store
from narrowlab.studies import adaln
from support import papermill


def test_the_full_study_has_its_own_sizes_unless_they_are_given():
    assert len(adaln.cases_of(adaln.Parameters.resolve(preset="full", device="cpu"))) == 24
    given = adaln.Parameters.resolve(preset="full", device="cpu", producers="SIX_WAY", rows="1k")
    assert {(one["rows"], one["dim"]) for one in adaln.cases_of(given)} == {
        (1024, 1536),
        (1024, 3072),
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"producers": "adaln_fp9"}, "did you mean 'adaln_fp8'"),
        ({"dim": 100}, "dim: .* nearest valid value is 96"),
        ({"rows": 10**10}, r"rows: .* try rows=\d+"),
    ],
)
def test_bad_parameters_are_named(given, message):
    with pytest.raises(ParameterError, match=message):
        adaln.Parameters.resolve(**given)


def test_a_chain_that_computes_something_else_is_wrong(monkeypatch, tmp_path):
    def chain(out):
        given = {"producers": "adaln_fp8", "isolate": False, "cache": "warm", "iterations": 1}
        rows = adaln.run(adaln.Parameters.resolve(device="cpu", out=out, **given)).result.rows
        return next(row for row in rows if row.contender == "chain")

    assert 0.02 < chain(tmp_path / "a").metrics["rel_error"] < 0.03
    narrowed = adaln.narrowed
    monkeypatch.setattr(adaln, "narrowed", lambda p, values: narrowed(p, values - p.shift))
    assert chain(tmp_path / "b").reason.startswith("its error is")


@pytest.mark.slow  # the released notebook runs the same cells
def test_the_notebook_runs_and_its_report_works_offline(tmp_path, open_offline):
    done = papermill("adaln.ipynb", tmp_path, "-p", "device", "cpu", "-p", "cache", "warm")
    assert done.returncode == 0, done.stderr
    result = store.read(tmp_path / "run")
    assert len(result.select("fused")) == len(result.select("chain")) == 9
    assert {row.contender for row in result.rows if row.status != "ok"} == {"raw launch"}
    page = open_offline(tmp_path / "run" / "report.html")
    assert page.locator(".chart:has(.trace)").count() == 2
    assert "eager chain" in page.locator(".finding").inner_text()
