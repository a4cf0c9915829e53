import importlib

import pytest

from narrowlab.bench.checksum import checksum


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_package_is_not_the_users_code_wherever_it_is_installed(
    is_installed, tmp_path, monkeypatch
):
    name = f"somewhere_{is_installed}"
    (tmp_path / f"{name}.py").write_text("def function(): ...")
    if is_installed:
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert (checksum(importlib.import_module(name).function) is None) == is_installed
