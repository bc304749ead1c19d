"""Read one sheet of an .xlsx workbook."""

import logging
import re
import zipfile
from collections import defaultdict
from html import unescape
from xml.etree import ElementTree

import fastexcel
import numpy as np
import polars as pl

from gpukmeans.cli.files.header_detection import SAMPLE_ROWS, find_layout
from gpukmeans.cli.files.numbers import is_number
from gpukmeans.cli.files.table import MAX_TEXT_BYTES, ReadOptions, Table, build_table

MAX_CELLS = 50_000_000
# An error cell, or a formula with no cached value
_VALUELESS_CELL = re.compile(
    rb'<c r="([A-Z]+)(\d+)"(?: s="\d+")?'
    rb'(?: t="e"[^>]*(?<!/)>(?:<f[^>]*/>|<f.*?</f>)?<v>([^<]+)|><f>([^<]+)</f>(?:<v ?/>|<v></v>)?</c>)'
)

logging.getLogger("fastexcel").setLevel(logging.ERROR)  # it logs a warning for every empty column


def read_sheet(path: str, options: ReadOptions) -> Table:
    try:
        _check_size(path)
        book = fastexcel.read_excel(path)
        sheet, text = _choose_sheet(path, book, options.sheet)
        text = _restore_error_cells(path, sheet, text)
        head = text.slice(options.skip_rows, SAMPLE_ROWS).fill_null("")
        layout = find_layout(path, [list(row) for row in head.rows()], options.header)
        start = options.skip_rows + layout.start
        body = text[start:] if start < text.height else text.clear()
        frame = _read_typed_columns(book, sheet.name, start, body) if body.height else body
    except (zipfile.BadZipFile, KeyError, fastexcel.FastExcelError) as error:
        raise ValueError(f"{path} is not a readable .xlsx workbook: {error}") from None
    table = build_table(path, frame, layout.header, start + 1 + np.arange(frame.height))
    table.decimal = options.decimal
    return table


def _check_size(path: str) -> None:
    """A sheet is loaded as a dense grid, so its last cell determines the memory that it needs."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_TEXT_BYTES:
            raise ValueError(f"{path} decompresses to more than the limit of {MAX_TEXT_BYTES / 2**30:g} GiB.")
        for name in archive.namelist():
            with archive.open(name) as member:
                last_cell = re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', member.read(4096))
            if last_cell and _parse_column_letters(last_cell[1]) * int(last_cell[2]) > MAX_CELLS:
                raise ValueError(
                    f"{path} has a sheet that reaches cell {(last_cell[1] + last_cell[2]).decode()}; "
                    f"the limit is {MAX_CELLS:,} cells."
                )


def _parse_column_letters(letters: bytes) -> int:
    return sum(26**i * (letter - 64) for i, letter in enumerate(letters[::-1]))


def _choose_sheet(
    path: str, book: fastexcel.ExcelReader, sheet_name: str | None
) -> tuple[fastexcel.ExcelSheet, pl.DataFrame]:
    """Return the sheet `sheet_name`, or else the only visible one with numbers, and its cells as text."""
    if sheet_name is not None and sheet_name not in book.sheet_names:
        available = ", ".join(map(repr, book.sheet_names))
        raise ValueError(f"{path} has no sheet {sheet_name!r}; it has {available}.")
    candidates = {}
    for name in [sheet_name] if sheet_name else book.sheet_names:
        sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
        text = sheet.to_polars()
        number_count = sum(is_number(cell or "") for row in text.head(SAMPLE_ROWS).rows() for cell in row)
        if sheet_name or len(book.sheet_names) == 1 or (sheet.visible == "visible" and number_count > 1):
            candidates[name] = sheet, text
        if len(candidates) > 1:
            raise ValueError(
                f"{path} has numbers on more than one sheet ({', '.join(map(repr, candidates))}). "
                "Choose one with --sheet NAME."
            )
    if not candidates:
        raise ValueError(f"{path} has no sheet with numbers in it.")
    return candidates.popitem()[1]


def _restore_error_cells(path: str, sheet: fastexcel.ExcelSheet, text: pl.DataFrame) -> pl.DataFrame:
    """Add the text of error cells and unevaluated formulas, which fastexcel reads as null."""
    with zipfile.ZipFile(path) as archive:
        entries = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        entry = next(entry for entry in entries if entry.get("name") == sheet.name)
        link = next(value for key, value in entry.items() if key.endswith("}id"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        target = next(entry.attrib["Target"] for entry in links if entry.get("Id") == link)
        markup = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    errors: dict[int, dict[int, str]] = defaultdict(dict)
    for letters, row_number, error, formula in _VALUELESS_CELL.findall(markup):
        if int(row_number) <= text.height:
            content = unescape((error or b"=" + formula).decode())
            errors[_parse_column_letters(letters) - 1][int(row_number) - 1] = content
    return text.with_columns(
        text[column.name].scatter(list(cells), list(cells.values()))
        for column in sheet.selected_columns
        if (cells := errors.get(column.absolute_index))
    )


def _read_typed_columns(
    book: fastexcel.ExcelReader, sheet: str, start: int, text: pl.DataFrame
) -> pl.DataFrame:
    """Read each column in its native dtype if that is lossless; fastexcel's text has only nine decimals."""
    typed = book.load_sheet(sheet, header_row=None, skip_rows=start, schema_sample_rows=None).to_polars()
    floats = None
    columns = []
    for column, cells in zip(typed, text, strict=True):
        is_lossless = column.dtype != pl.String and column.null_count() == cells.null_count()
        if is_lossless and column.dtype == pl.Float64 and not cells.is_in(["true", "false"]).any():
            integers = column.cast(pl.Int64, strict=False)
            columns.append(integers if column.eq_missing(integers).all() else column)
        elif is_lossless and isinstance(column.dtype, pl.Datetime):
            columns.append(column.dt.date() if (column.dt.truncate("1d") == column).all() else column)
        elif is_lossless and column.dtype != pl.Float64:
            columns.append(column)
        elif (rounded := cells.str.contains(r"^-?(0|\d+\.\d+)$").fill_null(False)).any():
            if floats is None:
                floats = book.load_sheet(sheet, header_row=None, skip_rows=start, dtypes="float").to_polars()
            exact = floats[column.name]
            rounded &= (cells.cast(pl.Float64, strict=False) != exact).fill_null(False)
            columns.append(exact.cast(pl.String).zip_with(rounded, cells))
        else:
            columns.append(cells)
    return pl.DataFrame(columns)
