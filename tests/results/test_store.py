import json

import pytest

from narrowlab.results import store
from narrowlab.results.schema import Row
from results_support import synthetic


@pytest.fixture
def run(tmp_path):
    result = synthetic()
    result.rows[0] = Row(**result.rows[0].model_dump(), artifacts=["a.png"])
    store.write(result, tmp_path)
    return tmp_path


def test_a_result_comes_back_whole_with_keys_that_we_do_not_know(run):
    assert json.loads((run / "result.json").read_text())["schema"] == 1
    result = store.read(run)
    assert result.rows[0].artifacts == ["a.png"] and result.rows[1:] == synthetic().rows[1:]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(run, encoding):
    expected, path = store.read(run), run / "result.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert store.read(path) == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "truncated"),
        (lambda text: "[]", "not a result"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "schema 2.*upgrade"),
        (lambda text: text.replace('"ok"', '"fine"'), "rows.0.status"),
        (lambda text: text.replace("0.012", "NaN"), "rel_error"),
        (lambda text: text.replace('"convrot8"', '"bf16"'), "same case, contender and mode"),
    ],
)
def test_a_bad_file_is_named(run, damage, message):
    path = run / "result.json"
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=f"result.json: .*{message}"):
        store.read(run)


def test_no_run_overwrites_another(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "reports_root", lambda: tmp_path)
    first, second = store.claim("micro", None), store.claim("micro", None)
    assert first != second and first.parent == tmp_path
    with pytest.raises(FileExistsError, match="already holds a run"):
        store.claim("micro", first)
