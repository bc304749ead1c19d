"""--labels preserves every input cell, and no output overwrites an input."""

import csv
import datetime
import gzip
import os
from pathlib import Path

import naive
import numpy as np
import openpyxl
import polars as pl
import pytest
import xlsxwriter
from command import FAITHFUL, FAITHFUL_X, write_file

from gpukmeans.cli.files import labels

ROWS = [
    ["zip", "note", "x", "distance"],
    ["00501", "=1+1", "1.50", "0"],
    ["01234", 'say "a, b"\nor not', "NA", "0"],
    ["90210", " é ", "2.5e0", "0"],
    ["10001", "", "+10", "0"],
]


@pytest.fixture
def fit_arguments(cli):
    with open("in.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(ROWS)
    return ["fit", "in.csv", "--init", write_file("start.csv", "0,0\n9,0\n"), "--missing", "drop", "--labels"]


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.tsv", "\t"), ("out.csv.gz", ",")])
def test_text_preserves_cells_and_dropped_rows(cli, fit_arguments, name, separator):
    assert "dropped for missing values: 1" in cli(*fit_arguments, name)
    assert "look like formulas" in cli.err
    with (gzip.open if name.endswith("gz") else open)(name, "rt", newline="", encoding="utf-8") as file:
        written = list(csv.reader(file, delimiter=separator))
    added = [["cluster", "distance_2"], ["0", "0.5"], ["", ""], ["0", "0.5"], ["1", "0.0"]]
    assert written == [row + suffix for row, suffix in zip(ROWS, added, strict=True)]


def test_a_sheet_keeps_formulas_and_leading_zeros_as_text(cli, fit_arguments):
    cli(*fit_arguments, "out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [cell.value for cell in sheet[2]] == ["00501", "=1+1", 1.5, 0, 0, 0.5]
    assert sheet["B2"].data_type == "s"
    assert [cell.value for cell in sheet[3]][2:] == ["NA", 0, None, None]


@pytest.mark.parametrize("source", ["in.parquet", "in.xlsx"])
def test_formulas_are_escaped_in_csv_output(cli, source):
    notes = ["=1+1", "@A1", "-A1", "+44 20", "-5", "a=b", None]
    frame = pl.DataFrame({"=note": notes, "kind": pl.Series(notes, dtype=pl.Categorical), "x": -1.5})
    frame.write_parquet("in.parquet")
    with xlsxwriter.Workbook("in.xlsx", {"strings_to_formulas": False}) as book:
        frame.write_excel(book)
    cli("fit", source, "-k1", "--columns", "x", "--labels", "out.csv")
    assert "now begins with '" in cli.err
    escaped = ["'=1+1", "'@A1", "'-A1", "'+44 20", *notes[4:]]
    written = pl.read_csv("out.csv")[:, :3].to_dict(as_series=False)
    assert written == {"'=note": escaped, "kind": escaped, "x": [-1.5] * 7}


def test_a_sheet_keeps_error_cells_and_exact_numbers(cli):
    rows = [("x", "ratio", "sum"), (1.5, "#DIV/0!", '=A2&"<"'), ("#N/A", 1 / 3, None), (2.5, 2, "#REF!")]
    book = openpyxl.Workbook()
    sheet = book.create_sheet("rows")
    for row in [(), *rows]:
        sheet.append([None, *row])
    book.save("in.xlsx")
    cli("fit", "in.xlsx", "-k1", "--columns", "x", "--missing", "drop", "--labels", "out.xlsx")
    assert [row[:3] for row in openpyxl.load_workbook("out.xlsx", data_only=True).active.values] == rows


def test_parquet_keeps_its_types(cli):
    frame = pl.DataFrame({"code": ["1", "2"], "x": [1.5, 2.5]})
    frame.write_parquet("in.parquet")
    cli("fit", "in.parquet", "-k1", "--labels", "out.parquet")
    assert pl.read_parquet("out.parquet")[:, :2].schema == frame.schema


def test_parquet_and_npy(cli, fit_arguments):
    cli(*fit_arguments, "out.parquet")
    cli(*fit_arguments, "out.npy")
    frame = pl.read_parquet("out.parquet")
    assert frame["zip"].to_list() == [row[0] for row in ROWS[1:]]
    assert frame["cluster"].to_list() == [0, None, 0, 1]
    assert np.load("out.npy").tolist() == [0, -1, 0, 1]


def test_a_sheet_keeps_its_types(cli):
    book = openpyxl.Workbook()
    rows = [
        ("007", datetime.datetime(2024, 1, 2), True, 1 / 3),
        ("B2", datetime.datetime(2024, 1, 3), False, 2),
    ]
    for row in [("code", "when", "open", "x"), *rows]:
        book.active.append(row)
    book.save("in.xlsx")
    cli("fit", "in.xlsx", "-k1", "--labels", "out.xlsx")
    assert [row[:4] for row in openpyxl.load_workbook("out.xlsx").active.values][1:] == rows


@pytest.mark.parametrize(("name", "read"), [("out.csv", pl.read_csv), ("out.xlsx", pl.read_excel)])
def test_cells_that_hold_lists_are_flattened(cli, name, read):
    cells = {"v": [[1.5, 2.5]] * 2, "tokens": [[1], [2, 3]], "about": [{"a": "é"}] * 2, "raw": [b"a"] * 2}
    pl.DataFrame(cells).write_parquet("in.parquet")
    cli("fit", "in.parquet", "-k1", "--columns", "v", "--labels", name)
    assert read(name).row(1) == (1.5, 2.5, "[2, 3]", '{"a": "é"}', "YQ==", 0, 0)


def test_the_dialect_and_header_are_kept(cli):
    cli("fit", write_file("in.csv", 'Title\n"";x;x\na;1,5;0\n;;\n\nb;2,5;0\n'), "-k1", "--labels", "out.csv")
    assert Path("out.csv").read_text() == ";x;x;cluster;distance\na;1,5;0;0;0,5\n;;;;\nb;2,5;0;0;0,5\n"


def test_a_byte_order_mark_and_footnotes_are_kept(cli):
    cli("fit", write_file("in.csv", "\ufeffé,y\n1,2\n\nSource: the census\n"), "-k1", "--labels", "out.csv")
    expected = "\ufeffé,y,cluster,distance\n1,2,0,0.0\nSource: the census,,,\n"
    assert Path("out.csv").read_text(encoding="utf-8") == expected


def test_labels_on_standard_output_match_the_reference(cli):
    centers = cli.json("fit", FAITHFUL, "-k3")["centers"]
    written = pl.read_csv(cli("fit", FAITHFUL, "-k3", "--labels", "-").encode())
    assert "Backend" in cli.err
    nearest, squares = naive.assign(FAITHFUL_X, centers)
    np.testing.assert_array_equal(written["cluster"], nearest)
    np.testing.assert_allclose(written["distance"], np.sqrt(squares))


def test_earlier_labels_are_not_clustered(cli):
    cli("fit", FAITHFUL, "-k2", "--labels", "out.csv")
    cli("fit", "out.csv", "-k3", "--labels", "twice.csv")
    assert cli.json("fit", "twice.csv", "-k2")["columns"] == ["eruptions", "waiting"]


def test_no_output_overwrites_an_input(cli):
    write_file("in.csv", "x\n1\n2\n")
    os.symlink("in.csv", "soft.csv")
    os.link("in.csv", "hard.csv")
    for option in ["--labels", "--save", "--checkpoint"]:
        for name in ["./in.csv", "soft.csv", "hard.csv"]:
            assert "overwrite the input" in cli.error("fit", "in.csv", "-k1", option, name)
    assert "writes that file too" in cli.error("fit", "in.csv", "-k1", "--labels", "a.csv", "--save", "a.csv")
    os.mkdir("nested")
    for name in ["out.npy", "nested/part.parquet"]:
        assert "would become a shard" in cli.error("fit", ".", "-k1", "--labels", name)
    assert Path("in.csv").read_text() == "x\n1\n2\n"


def test_a_failed_write_leaves_the_old_file(cli):
    write_file("out.xlsx", "old")
    write_file("in.csv", f"x,note\n1,{'a' * 40_000}\n")
    assert "too long for a sheet" in cli.error("fit", "in.csv", "-k1", "--labels", "out.xlsx")
    assert Path("out.xlsx").read_text() == "old"
    assert sorted(os.listdir()) == ["in.csv", "out.xlsx"]


def test_unwritable_outputs_are_rejected(cli, monkeypatch):
    assert "no directory" in cli.error("fit", FAITHFUL, "-k2", "--labels", "absent/out.csv")
    assert "must end in" in cli.error("fit", FAITHFUL, "-k2", "--plot", "out.doc")
    monkeypatch.setattr(labels, "MAX_SHEET_ROWS", 100)
    assert "limit of 100 rows" in cli.error("fit", FAITHFUL, "-k2", "--labels", "out.xlsx")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root can write to any directory
    assert "is not writable" in cli.error("fit", FAITHFUL, "-k2", "--labels", "out.csv")
