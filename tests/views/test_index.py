import pytest

from narrowlab.results import store
from narrowlab.views.index import write_index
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
    assert page.locator("td a").all_inner_texts() == ["deep/new", odd, "foreign"]
    for text in ("INCOMPLETE", "truncated, or not JSON"):
        assert page.get_by_role("cell", name=text).count() == 1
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
