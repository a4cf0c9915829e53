import pytest

from narrowlab.results import store
from narrowlab.studies import compare
from results_support import synthetic


@pytest.fixture
def reports(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "reports_root", lambda: tmp_path)
    for day, study in enumerate(["micro", "micro", "ffn", "micro"], 1):
        update = {"study": study, "environment": {"date": f"2026-01-0{day}"}}
        store.write(synthetic().model_copy(update=update), tmp_path / str(day))
    return tmp_path


@pytest.mark.parametrize(
    ("given", "days"), [({}, "24"), ({"after": "2"}, "12"), ({"before": "1"}, "14")]
)
def test_a_run_left_out_is_the_nearest_of_the_same_study(reports, given, days):
    report = compare.run({name: reports / day for name, day in given.items()})
    assert report["differences"].parts[0].rows == [["date", *(f"2026-01-0{day}" for day in days)]]


def test_mistakes_are_named(reports):
    with pytest.raises(ValueError, match=r"before: .* has no earlier run of ffn"):
        compare.run({"after": reports / "3"})
    with pytest.raises(ValueError, match="did you mean 'before'"):
        compare.run({"_ih": ["# Parameters\nbefor = 1"], "befor": 1})
    with pytest.raises(FileExistsError, match="already holds a run"):
        compare.run({"out": reports / "1"})
