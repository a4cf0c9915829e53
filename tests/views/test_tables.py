"""A table says the same in the page and in its CSV."""

import csv

import pytest

from narrowlab.views.tables import Column, Table, size


def shown(table):
    return [[cell.text for cell in row] for row in table.cells]


def test_the_csv_has_the_pages_units_and_names_them():
    columns = [Column("Error", "percent"), Column("Weights", "size"), Column("µs", ",.1f")]
    table = Table("t", columns, [[0.0126, 154266688, 60.25]])
    assert shown(table) == [["1.26%", "154.3 MB", "60.2"]]
    assert list(csv.reader(table.csv().splitlines())) == [
        ["Error (%)", "Weights (MB)", "µs"],
        ["1.26", "154.266688", "60.25"],
    ]


def test_a_column_has_one_unit():
    table = Table("t", [Column("Weights", "size")], [[1.51e9], [7.6e8], [24576]])
    assert shown(table) == [["1,510.0 MB"], ["760.0 MB"], ["0.025 MB"]]


@pytest.mark.parametrize(
    ("unit", "value", "text"),
    [
        ("size", 24576, "24.6 kB"),
        (",.1f", 0.004, "0.004"),
        (",.0f", 0.31, "0.31"),
        (",.1f", 0, "0.0"),
        ("ratio", 0.0021, "0.0021×"),
        ("percent", 1e-5, "0.001%"),
    ],
)
def test_a_small_value_is_not_shown_as_zero(unit, value, text):
    assert Column("", unit).show(value) == text and size(0) == "0 bytes"
