"""What is measured is what the notebook shows."""

from pathlib import Path

import pytest
import torch

from narrowlab.studies import micro
from narrowlab.studies.micro import Parameters

CELL = "M = None\nformats = None\nseed = 0\nout = None\nresume = None\n"


def after(*cells):
    """The parameters once these cells have run, in this order."""
    names = {"_ih": ["", *cells], "torch": torch, "Path": Path}
    for cell in cells:
        exec(cell, names)
    return Parameters.from_notebook(names)


def test_a_misspelt_name_in_the_parameters_cell_is_refused_until_it_is_corrected():
    with pytest.raises(micro.bench.ParameterError, match="'m'; did you mean 'M'"):
        after(CELL, CELL.replace("M = None", "m = 512"))
    assert after(CELL + "m = 512", CELL.replace("None", "512", 1)).M == [512]


def test_other_names_there_are_the_users_own(capsys):
    assert after(CELL.replace("M = None", "m = 4\nM = 2 * m")).M == [8]
    after(CELL + "K = 512")
    assert "K is not a parameter of this study" in capsys.readouterr().out


@pytest.mark.parametrize("value", ["torch.ones(2)", "[1, 2]", "'an answer'.upper()", "3"])
def test_a_variable_that_shares_a_parameters_name_is_not_taken_for_it(value):
    assert after(CELL, f"out = {value}").out is None
    assert after(CELL.replace("out = None", "out = 'kept'"), f"out = {value}").out == Path("kept")
    assert after(CELL, "# Parameters\nout = 'given'\n", f"out = {value}").out == Path("given")


def test_a_later_cell_can_still_set_a_parameter():
    found = after(CELL, "formats = ['fp8']\nout = 'here'", "M = 8", "resume = Path('a') / 'b'")
    assert (found.stored()["formats"], found.M) == (["fp8"], [8])
    assert (found.out, found.resume) == (Path("here"), Path("a/b"))
    assert after(CELL, "M = torch.ones(2, 2)").M is None


def test_a_line_that_was_deleted_no_longer_counts():
    with_resume = CELL.replace("resume = None", "resume = 'old'")
    assert after(with_resume, CELL.replace("resume = None\n", "")).resume is None


def test_a_released_notebooks_model_is_not_the_newer_parameter():
    assert after(CELL, "model = torch.nn.Linear(16, 32)").shapes == after(CELL).shapes
    assert after(CELL + "model = torch.nn.Linear(16, 32)").shapes == [(16, 32)]
