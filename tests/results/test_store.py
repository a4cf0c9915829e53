import json
import os

import pytest

from narrowlab.results import store
from narrowlab.results.journal import Journal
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


def test_a_claim_that_was_never_filled_does_not_block_its_folder(tmp_path):
    store.claim("micro", tmp_path)
    os.utime(tmp_path / "result.json", (0, 0))
    assert store.read(store.start(synthetic(), tmp_path)) == synthetic()


def test_every_row_is_kept_at_once_and_the_bytes_written_grow_linearly(tmp_path, monkeypatch):
    result, written, write = synthetic(), [], store.write
    row, result.rows, result.complete = result.rows[0], [], False
    journal = Journal(result, store.start(result, tmp_path))
    monkeypatch.setattr(
        store, "write", lambda *given: written.append(len(result.rows)) or write(*given)
    )
    for at in range(100):
        result.rows.append(row.model_copy(update={"case": {"M": at}}))
        journal.save()
        assert store.read(tmp_path).rows == result.rows
    assert sum(written) <= 3 * 100  # against 5,050 for a whole file each time
    with (tmp_path / store.JOURNAL_FILE).open("a") as file:
        file.write('{"case": {"M"')  # as a kill leaves it
    assert store.read(tmp_path).rows == result.rows
    store.write(result, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["result.json"]
