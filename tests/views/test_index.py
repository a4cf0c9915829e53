import errno

import pytest

from narrowlab.results import store
from narrowlab.views.index import write_index
from narrowlab.views.report import Page, draw
from results_support import synthetic


def test_the_index_leads_to_every_run_and_names_those_it_cannot_read(tmp_path, open_offline):
    odd = "<b>50% #1"
    for name, date in ((odd, "2026-01-01"), ("deep/new", "2026-02-01")):
        result = synthetic().model_copy(update={"environment": {"date": date}})
        store.write(result.model_copy(update={"complete": name != odd}), tmp_path / name)
    store.write(synthetic().model_copy(update={"study": "unheard"}), tmp_path / "foreign")
    store.claim("micro", tmp_path / "empty")
    write_index(tmp_path)
    page = open_offline(write_index(tmp_path))
    assert page.locator("article a").all_inner_texts() == ["deep/new", odd, "foreign"]
    for text in ("INCOMPLETE", "truncated, or not JSON"):
        assert page.get_by_text(text).count() == 1
    page.get_by_role("link", name=odd).click()
    assert "fp8 is fastest" in page.locator(".finding").inner_text()


def test_someone_elses_index_is_kept(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no run under"):
        write_index(tmp_path)
    store.write(synthetic(), tmp_path / "run")
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(FileExistsError, match="some other page"):
        write_index(tmp_path)
    assert (tmp_path / "index.html").read_text() == "mine"


def test_runs_of_one_study_are_told_apart_and_a_new_one_enters_itself(tmp_path, open_offline):
    first = synthetic().model_copy(update={"parameters": {"train": True, "seed": 0}})
    store.write(first, tmp_path / "first")
    index = write_index(tmp_path)
    second = synthetic({"bf16": (100, 0), "w4a16": (50, 0.1)})
    second.parameters, second.rows = {"train": False, "seed": 0}, second.rows[:2]
    draw(second).publish(store.start(second, tmp_path / "deep" / "second"))
    runs = open_offline(index).locator("article")
    assert [one.locator("a, dd").all_inner_texts() for one in runs.all()] == [
        ["deep/second", "1×64→64", "bf16, w4a16", "train False"],
        ["first", "1×64→64, 2×64→64", "bf16, convrot8, fp8", "train True"],
    ]


def test_a_read_only_run_and_null_formats_are_listed(tmp_path, monkeypatch, open_offline):
    def save(self, path, plain=Page.save):
        if path.parent.name == "theirs":  # a mode would not stop root
            raise PermissionError(errno.EACCES, "Permission denied")
        plain(self, path)

    monkeypatch.setattr(Page, "save", save)
    store.write(synthetic(), tmp_path / "theirs")
    store.write(synthetic().model_copy(update={"parameters": {"formats": None}}), tmp_path / "null")
    page = open_offline(write_index(tmp_path))
    assert page.locator("article a").all_inner_texts() == ["null"]
    assert page.locator("article", has_text="fp8 is fastest").count() == 2
