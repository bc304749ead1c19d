"""Each file variant parses to the same numbers as a clean CSV, or gives an actionable error."""

import datetime
import gzip
import io
import sys

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from command import FAITHFUL_X, write_file

from gpukmeans.cli.arguments import parse_arguments
from gpukmeans.cli.files import sheet, text
from gpukmeans.cli.files.dataset import read_dataset

pytestmark = pytest.mark.usefixtures("cli")

FRAME = pd.DataFrame(FAITHFUL_X, columns=["eruptions", "waiting"]).astype({"waiting": int})
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
BODY = CLEAN.partition("\n")[2]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def read_file(name, *options):
    return read_dataset(parse_arguments(["fit", name, "-k1", *options]))


def format_csv(header, row):
    return "".join([header + "\n", *(row.format(*pair, i=i) + "\n" for i, pair in enumerate(FAITHFUL_X, 1))])


WITH_HEADER = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS,
    "decimal commas and tabs": SEMICOLONS.replace(";", "\t"),
    "decimal commas and spaces": SEMICOLONS.replace(";", " "),
    "decimal commas in quotes": format_csv("eruptions,waiting", '"{};"|{:g}')
    .replace(".", ",")
    .replace(';"|', '",'),
    "aligned": format_csv("  eruptions   waiting", "  {:9}  {:8g} "),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "CR twice": CLEAN.replace("\n", "\r\r\n"),
    "last field omitted": "eruptions,waiting,note\n" + BODY[:-1] + ",windy\n",
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n", 5) + "  \n,\n",
    "title": "Old Faithful\n" + CLEAN,
    "padded title": "Old Faithful,\n,\n" + CLEAN,
    "title with commas": "Old Faithful, Yellowstone, 1985\n" + CLEAN,
    "title with a number": "Year,1985\n\n" + CLEAN,
    "title over spaces": "The Old Faithful geyser\n" + CLEAN.replace(",", " "),
    "comments": "# source: R\n# rows: 272\n" + CLEAN,
    "savetxt": format_csv("# eruptions waiting", "{:.18e} {:.18e}"),
    "footnotes": CLEAN + "\nSource: the park rangers\nTimes are in minutes,\n",
    "comments below": CLEAN.replace(",", " ") + "# that is all\n",
    "separator directive": "sep=;\n" + SEMICOLONS,
    "quoted": format_csv('"eruptions","waiting"', '"{}","{}"'),
    "padded and quoted": format_csv("eruptions, waiting, note", '{}, {}, "a, b"'),
    "unescaped quotes": format_csv("eruptions,waiting,note", '{},{},5" pipe'),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "pandas index of times": FRAME.set_index(FRAME.index / 4).to_csv(),
    "write.csv": format_csv('"","eruptions","waiting"', '"{i}",{},{}'),
    "write.table": format_csv('"eruptions" "waiting"', '"{i}" {} {}'),
    "write.table with tabs": format_csv("eruptions\twaiting", "{i}\t{}\t{}"),
    "write.table with names": format_csv('"eruptions" "waiting"', '"day {i}" {} {}'),
    "pandas index": FRAME.set_index(FRAME.index[::-1] * 3).to_csv(),
    "named index after a filter": FRAME.set_index(pd.Index(FRAME.index * 3 // 2, name="visit")).to_csv(),
    "pandas twice": FRAME.reset_index(names="Unnamed: 0").to_csv(),
    "ids": format_csv("site_id,eruptions,PlotID,waiting,n,code", "{i}7,{},{i}3,{},{i},00{i}"),
    "text": format_csv("eruptions,place,waiting,day", '{},"flat {i}; north,\nside",{},2024-01-31'),
    "earlier clusters": format_csv("eruptions,Cluster,waiting", "{},2,{}"),
    "units": format_csv("eruptions,waiting", "{} min,${}"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("content", WITH_HEADER.values(), ids=WITH_HEADER)
def test_text_with_a_header(content):
    dataset = read_file(write_file("data.csv", content))
    assert dataset.selection.names == ["eruptions", "waiting"]
    np.testing.assert_array_equal(dataset.X, FAITHFUL_X)


@pytest.mark.parametrize(
    "content",
    [
        BODY,
        "\ufeff" + BODY.replace(",", " "),
        "Old Faithful\n" + BODY,
        BODY.replace(",", ";").replace(".", ","),
        pd.DataFrame(FAITHFUL_X).to_csv(),
        "Dauer (Ø),待ち時間\n" + BODY,
        "x,x\n" + BODY,
    ],
    ids=["no header", "BOM", "title", "decimal commas", "numbered columns", "not English", "repeated names"],
)
def test_text_with_other_names_or_none(content):
    np.testing.assert_array_equal(read_file(write_file("data.txt", content)).X, FAITHFUL_X)


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (",x1,x2\n1,5.5,6\n2,7.5,8\n", ["x1", "x2"]),
        ("a,\n1.5,5\n2.5,7\n", ["a", "x2"]),
        ("Old Faithful,\n1.5,5\n2.5,7\n", ["x1", "x2"]),
        ("a,b\n1,5,\n2,7,\n", ["a", "b"]),
        ("year,inf\n1948,8.1\n1949,-1.2\n", ["year", "inf"]),
        (",1940,1945\nfood,22.2,44.5\nrent,10.5,15.5\n", ["1940", "1945"]),
        ("land,1999,2000,2001\nA,745,2666,3\nB,37737,80488,4\n", ["1999", "2000", "2001"]),
        ("leaf,400,402,404,406,408,410,412,414\n" + f"a{',0.5' * 8}\n" * 2, [*map(str, range(400, 416, 2))]),
    ],
)
def test_ambiguous_headers(content, names):
    dataset = read_file(write_file("data.csv", content))
    assert (dataset.selection.names, len(dataset.X)) == (names, 2)


def test_the_pandas_index_of_a_parquet_file_is_excluded():
    FRAME.set_index(pd.Index(FRAME.index / 4, name="hour")).to_parquet("data[1].parquet")
    assert read_file("data[1].parquet").selection.excluded == {"hour": "row names"}
    assert read_file("data[1].parquet", "--columns", "hour").selection.names == ["hour"]


def test_an_evenly_spaced_first_column_is_a_measurement():
    content = FRAME.set_index(pd.Index(FRAME.index * 2, name="depth")).to_csv()
    assert read_file(write_file("data.csv", content)).selection.names == ["depth", "eruptions", "waiting"]


def test_standard_input(monkeypatch):
    piped = io.BufferedReader(io.BytesIO(gzip.compress(CLEAN.encode())))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    np.testing.assert_array_equal(read_file("-").X, FAITHFUL_X)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "12", "−3", "(4.5)"], [1234.5, 12, -3, -4.5]),
        (["1.234,5", "1\xa0000", "2,5"], [1234.5, 1000, 2.5]),
        (["12%", "7.5%"], [12, 7.5]),
        (["1"] * 5000 + ["2,5"], [1] * 5000 + [2.5]),
    ],
)
def test_number_formats(cells, expected):
    dataset = read_file(write_file("data.tsv", "name\tx\n" + "".join(f"a\t{cell}\n" for cell in cells)))
    assert dataset.X[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("x\n1,5\n2,25\n", ["--decimal", ","], [[1.5], [2.25]]),
        ("x\ty\n1,234\t1\n5,678\t2\n", ["--decimal", "."], [[1234, 1], [5678, 2]]),
        ("x;y\n1.234;1\n5.678;2\n", ["--decimal", ","], [[1234, 1], [5678, 2]]),
        ("x;y\n1,234;1\n567;2\n", ["--decimal", "."], [[1234, 1], [567, 2]]),
        ("x;y\n1,234;1,5\n567;2,5\n", ["--decimal", ","], [[1.234, 1.5], [567, 2.5]]),
        ("x,y\n1.5,1,234\n2.5,5,678\n", ["--header"], [[1.5, 1, 234], [2.5, 5, 678]]),
        ("0\n" + "1.5\n" * 10, ["--header"], [[1.5]] * 10),
        ("size,2020\n1.5,2\n3.5,4\n", ["--header"], [[1.5, 2], [3.5, 4]]),
        ("0,1\n" + BODY, ["--no-header"], [[0, 1], *FAITHFUL_X.tolist()]),
        ("Lengths\nx\n1.5\n2.5\n", ["--skip-rows", "1"], [[1.5], [2.5]]),
        ("é,y\n1,2\n".encode("cp1252"), ["--encoding", "cp1252"], [[1, 2]]),
        ("x\ty\n1\t2\n".encode("utf-16"), ["--encoding", "utf-16"], [[1, 2]]),
        ("x,y\n1,2\n3,NA\n,4\n?,5\n#DIV/0!,6\n", ["--missing", "drop"], [[1, 2]]),
        ('x\n1\n""\n', ["--missing", "drop"], [[1]]),
    ],
)
def test_the_error_names_the_option_that_resolves_it(cli, content, options, expected):
    assert options[0] in cli.error("fit", write_file("data.csv", content), "-k1")
    assert read_file("data.csv", *options).X.tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CLEAN + BODY * 40 + "3.1,soon\n",
            "row 11153 (line 11154), column 'waiting': 'soon' is not a number",
        ),
        ('x,note\n1,"a\nb"\n\n2,c\noops,d\n', "row 3 (line 6), column 'x': 'oops'"),
        ("x,y\nno,no\n1,2\n3,4\n5,6\n", "row 1 (line 2), column 'x': 'no'"),
        (CLEAN + "no reading\n", "row 273 (line 274), column 'eruptions': 'no reading'"),
        (",x,y\n0,no,1\n1,2,3\n2,4,5\n", "row 1 (line 2), column 'x': 'no'"),
        ("x;y\n1,5;2,5\n3,5;1,234,567\n", "'1,234,567' is invalid for the decimal mark ','"),
        ("x,y\n1,2\n3,inf\n", "row 2 (line 3), column 'y': the value is infinite"),
        ("x,y\n1,2\n3,4,5\n6,7\n", "line 3 has 3 fields"),
        ("x y\n1 2\n3\n6 7\n", "line 3 has 1 fields"),
        ('x,y\n1,2\n3,4\n5,"6\n7,8\n', "line 4"),
        ("name,town\nAda,Leeds\n", "no numeric column"),
        ("x,y\n", "no data rows"),
        ("", "no data rows"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-20], "gzip"),
        (",".join(["1"] * 20_000), "the limit is 16,384"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_invalid_text(cli, content, message):
    assert message in cli.error("fit", write_file("data.csv", content), "-k1")


@pytest.mark.parametrize("name", ["bad.xlsx", "bad.parquet", "bad.npy"])
def test_corrupt_or_missing_files(cli, name):
    assert "No such file" in cli.error("fit", name, "-k1")
    assert f"{name} is not a readable" in cli.error("fit", write_file(name, CLEAN), "-k1")


def test_size_limits(cli, monkeypatch):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 2000)
    assert "limit" in cli.error("fit", write_file("big.csv", CLEAN), "-k1")
    assert "limit" in cli.error("fit", write_file("big.gz", gzip.compress(b"1\n" * 5000)), "-k1")
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save("far.xlsx")
    assert f"{sheet.MAX_CELLS:,} cells" in cli.error("fit", "far.xlsx", "-k1")


def test_the_report_lists_excluded_columns(cli):
    content = format_csv(",site_id,place,eruptions,n,waiting,date,gap", "{i},{i}1,here,{},{i},{},45000,")
    assert cli.json("fit", write_file("data.csv", content), "-k1")["left_out"] == {
        "x1": "row names",
        "site_id": "id",
        "place": "text",
        "n": "row numbers",
        "date": "date",
        "gap": "empty",
    }
    assert "site_id (id), place (text)" in cli("fit", "data.csv", "-k1")
    assert read_file("data.csv", "--columns", "6,Site ID").selection.names == ["waiting", "site_id"]
    assert "no column 'depth'" in cli.error("fit", "data.csv", "-k1", "--columns", "depth")


def is_clustered(name, cells):
    """Whether a first column of this name is clustered."""
    content = f"{name},y\n" + "".join(f"{cell},{i / 7}\n" for i, cell in enumerate(cells))
    return name in read_file(write_file("data.csv", content)).selection.names


DISTINCT, REPEATING = [40_000 + 7 * i * i for i in range(12)], [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("id ID site_id PlotID id_client zip country_code order_no Kundennummer SKU", REPEATING),
        ("customerid OBJECTID Patient Kunden-Nr. timestamp start_date index", DISTINCT),
        ("user_id", ["1.0", "", "7.0"]),
        ("sample x", range(1001, 1013)),
        ("x", [3, 1, 4, 12, 5, 9, 2, 6, 7, 10, 11, 8]),
    ],
)
def test_ids_are_excluded(names, cells):
    assert [name for name in names.split() if is_clustered(name, cells)] == []


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("humid acid amountpaid bid phone_calls sales_to_date atomic_number no_of_rooms width", DISTINCT),
        ("key index sample days_since_date num_orders lines_of_code", REPEATING),
        ("ID NO refractive_index date", [1.5, 2.25, 3]),
        ("age year", range(18, 40)),
    ],
)
def test_measurements_are_not_detected_as_ids(names, cells):
    assert [name for name in names.split() if not is_clustered(name, cells)] == []


def test_a_totals_row_is_skipped_only_if_it_equals_the_sum():
    with pytest.warns(UserWarning, match="row 3 is a summary row"):
        assert read_file(write_file("sum.csv", "firm,x\nA,1\nB,2\nTotal,3\n")).X.tolist() == [[1], [2]]
    assert len(read_file(write_file("oil.csv", "firm,x\nA,1\nB,2\nTotal,7\n")).X) == 3


TOTALS, MEANS = (",".join(f"{x:.2f}" for x in f(FAITHFUL_X, axis=0)) + "\n" for f in (np.sum, np.mean))


@pytest.mark.parametrize(
    ("above", "below"),
    [("", f",{TOTALS}"), ("", f"Total,{TOTALS}Average,{MEANS}"), (f"World,{TOTALS}", "")],
    ids=["unlabeled", "with a mean", "on top"],
)
def test_other_summary_rows(above, below):
    with pytest.warns(UserWarning, match="is a summary row"):
        dataset = read_file(write_file("sum.csv", format_csv(f"day,x,y\n{above}", "day {i},{},{}") + below))
    np.testing.assert_array_equal(dataset.X, FAITHFUL_X)


def test_rows_that_add_up_by_chance_are_kept():
    assert len(read_file(write_file("chance.csv", "x,y\n1,0\n2,1\n3,1\n6,2\n")).X) == 4


def test_unsupported_compression_is_rejected_by_suffix(cli):
    assert ".bz2 format is not supported" in cli.error("fit", write_file("a.csv.bz2", b"BZh\xff"), "-k1")


def test_workbook(cli):
    book = openpyxl.Workbook()
    book.active.append(["Notes only"])
    rows = book.create_sheet("rows")
    for row in [
        ["A title"],
        [],
        [None, "when", "tiny", "y"],
        *[[None, datetime.date(2024, 1, 2), 1e-12, 2]] * 3,
    ]:
        rows.append(row)
    rows.append([None, None, "NA", "4"])
    book.save("data.xlsx")
    assert "row 4 (line 7), column 'tiny'" in cli.error("fit", "data.xlsx", "-k1")
    assert read_file("data.xlsx", "--missing", "drop").X.tolist() == [[1e-12, 2]] * 3

    book.active.append([5, 6])
    book.save("data.xlsx")
    assert "--sheet" in cli.error("fit", "data.xlsx", "-k1")
    assert read_file("data.xlsx", "--sheet", "Sheet").X.tolist() == [[5, 6]]


def test_parquet_with_an_index_and_an_embedding_column():
    FRAME.set_index(FRAME.index[::-1].to_numpy() ** 2).to_parquet("indexed.parquet")
    np.testing.assert_array_equal(read_file("indexed.parquet").X, FAITHFUL_X)
    vectors = FAITHFUL_X.astype(np.float32)
    pl.DataFrame({"title": "a", "v": pl.Series(vectors).arr.to_list()}).write_parquet("vectors.parquet")
    dataset = read_file("vectors.parquet")
    assert dataset.selection.names == ["v1", "v2"]
    np.testing.assert_array_equal(dataset.X, vectors, strict=True)


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "u1", "i8", "?"])
def test_arrays(dtype):
    array = np.asfortranarray(FAITHFUL_X.astype(dtype))
    np.save("rows.npy", array)
    np.save("column.npy", array[:, 0])
    np.testing.assert_array_equal(read_file("rows.npy").X, array)
    np.testing.assert_array_equal(read_file("rows.npy", "--columns", "2").X, array[:, 1:])
    np.testing.assert_array_equal(read_file("column.npy").X, array[:, :1])


def test_pickled_arrays_are_rejected(cli):
    np.save("objects.npy", np.array([[1, None]]))
    assert "objects.npy is not a readable" in cli.error("fit", "objects.npy", "-k1")
