"""Write the input rows with their cluster and distance, one block at a time."""

import gzip
import json
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from gpukmeans.atomic import atomic_path
from gpukmeans.cli.files.numbers import MISSING
from gpukmeans.cli.files.table import MAX_COLUMNS, expand_vectors, make_unique_names
from gpukmeans.cli.files.values import ColumnParser, ParsedRows

MAX_SHEET_ROWS = 1_048_575
_MAX_CELL_CHARACTERS = 32_767
_FORMULA_START = r"^\s*[-+=@]"
_SIGNED_NUMBER = r"^\s*(-[\d.,$€£¥% ]*|\+[\d.,]*)([eE][-+]?\d+)?$"


@dataclass(frozen=True)
class LabeledRows:
    rows: ParsedRows
    labels: np.ndarray
    distances: np.ndarray

    def get_header(self, frame: pl.DataFrame) -> list[str]:
        """Return the column names of `frame`, with the input's exactly as in the file."""
        original = self.rows.parser.table.header or []
        return original + frame.columns[-2:] if len(original) == frame.width - 2 else frame.columns

    def to_frame(self, typed: bool) -> pl.DataFrame:
        """Return the labeled table; `typed` converts text columns to numbers where that is lossless."""
        parser, row_mask = self.rows.parser, self.rows.row_mask
        frame = parser.table.frame
        if typed and parser.table.line_numbers is not None:
            text_columns = [cells for cells in frame if cells.dtype == pl.String]
            frame = frame.with_columns(_convert_to_numbers(cells, parser) for cells in text_columns)
        added = pl.DataFrame([self.labels.astype(np.int32), self.distances], orient="col")
        if not row_mask.all():
            indices = pl.Series(np.cumsum(row_mask) - 1).scatter(np.flatnonzero(~row_mask), None)
            added = added.select(pl.all().gather(indices))
        added.columns = make_unique_names([*frame.columns, "cluster", "distance"])[-2:]
        return frame.hstack(added)

    def to_flat_frame(self, typed: bool) -> pl.DataFrame:
        """As `to_frame`, with scalar cells: clustered vectors are expanded, and other lists become JSON."""
        frame, used = self.to_frame(typed), self.rows.parser.parsed
        columns = [cells if cells.name in used else _convert_to_scalars(cells) for cells in frame]
        return expand_vectors(pl.DataFrame(columns))


def check_sheet_size(path: str | None, n_rows: int, n_columns: int) -> None:
    if path and path.lower().endswith(".xlsx") and (n_rows > MAX_SHEET_ROWS or n_columns + 2 > MAX_COLUMNS):
        raise ValueError(
            f"{path} would exceed a sheet's limit of {MAX_SHEET_ROWS:,} rows and {MAX_COLUMNS:,} columns. "
            "Write .csv or .parquet instead."
        )


def is_labels_only(path: str | None) -> bool:
    return path is not None and path.lower().endswith(".npy")


def write_labels(path: str, blocks: Iterable[LabeledRows]) -> None:
    if path == "-":
        _write_text(None, blocks)
        return
    writers = {".xlsx": _write_sheet, ".parquet": _write_parquet, ".npy": _write_array}
    with atomic_path(path) as temporary:
        writers.get(Path(path).suffix.lower(), _write_text)(temporary, blocks)


def _write_text(path: Path | None, blocks: Iterable[LabeledRows]) -> None:
    suffixes = [suffix.lower() for suffix in path.suffixes] if path else []
    has_formulas = is_text = False
    with ExitStack() as stack:
        file = stack.enter_context(path.open("wb")) if path else sys.stdout.buffer
        if suffixes[-1:] == [".gz"]:
            file = stack.enter_context(gzip.GzipFile("", "wb", 1, file, mtime=0))
        for index, block in enumerate(blocks):
            parser, frame = block.rows.parser, block.to_flat_frame(typed=False)
            separator = parser.table.separator or ","
            if ".tsv" in suffixes or (separator == " " and ".txt" in suffixes):
                separator = "\t"
            elif separator == " " or (separator == "\t" and ".csv" in suffixes):
                separator = ","
            header = pl.DataFrame([[name or None for name in block.get_header(frame)]], orient="row")
            is_text = parser.table.separator is not None
            # A text file's clustered columns are most of its cells, and hold only numbers.
            unparsed = frame.drop(parser.parsed) if is_text else frame
            has_formulas = has_formulas or any(map(_has_formulas, [unparsed, header.transpose()]))
            if not is_text:
                header, frame = _escape_formulas(header), _escape_formulas(frame)
            if index == 0:
                bom = parser.table.has_bom and path is not None
                header.write_csv(file, include_header=False, separator=separator, include_bom=bom)
            decimal_comma = parser.decimal == ","
            frame.write_csv(file, include_header=False, separator=separator, decimal_comma=decimal_comma)
    if has_formulas:
        outcome = "a spreadsheet may run them" if is_text else "each now begins with ' to keep it text"
        warnings.warn(
            f"Some cells look like formulas, and {outcome}. --labels OUT.xlsx keeps them as text, unchanged.",
            stacklevel=1,
        )


def _is_formula(text: pl.Expr) -> pl.Expr:
    return text.str.contains(_FORMULA_START) & ~text.str.contains(_SIGNED_NUMBER)


def _has_formulas(frame: pl.DataFrame) -> bool:
    return any(cells.any() for cells in frame.select(_is_formula(pl.col(pl.String)).any()))


def _escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    text = pl.col(pl.String)
    return frame.with_columns(pl.when(~_is_formula(text)).then(text).otherwise(text.str.replace("^", "'")))


def _write_parquet(path: Path, blocks: Iterable[LabeledRows]) -> None:
    from polars.io.plugins import register_io_source

    frames = (block.to_frame(typed=True) for block in blocks)
    first = next(frames)
    errors: list[BaseException] = []

    def generate_frames(*_: object) -> Iterator[pl.DataFrame]:
        try:
            for frame in chain([first], frames):
                yield frame.select(first.columns).cast(first.schema)
        except BaseException as error:  # Polars would wrap it in its own exception
            errors.append(error)

    register_io_source(generate_frames, schema=first.schema).sink_parquet(path)
    if errors:
        raise errors[0]


def _write_array(path: Path, blocks: Iterable[LabeledRows]) -> None:
    """Write only the labels, with -1 for dropped and skipped rows."""
    with path.open("wb") as file:
        header = {"descr": "<i4", "fortran_order": False, "shape": (0,)}
        np.lib.format.write_array_header_1_0(file, header)  # padded by NumPy so that the length can grow
        start = file.tell()
        for block in blocks:
            labels = np.full(len(block.rows.row_mask), -1, dtype="<i4")
            labels[block.rows.row_mask] = block.labels
            file.write(labels.data)
        header["shape"] = ((file.tell() - start) // 4,)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)


def _write_sheet(path: Path, blocks: Iterable[LabeledRows]) -> None:
    import xlsxwriter

    options = {"constant_memory": True, "nan_inf_to_errors": True, "remove_timezone": True}
    with xlsxwriter.Workbook(path, options) as book:
        sheet, row_index = book.add_worksheet(), 0
        # write() converts some strings to formulas or links; write_string() does not.
        sheet.add_write_handler(str, lambda sheet, *cell: sheet.write_string(*cell))
        styles = {pl.Date: "yyyy-mm-dd", pl.Datetime: "yyyy-mm-dd hh:mm:ss", pl.Time: "hh:mm:ss"}
        formats = {dtype: book.add_format({"num_format": style}) for dtype, style in styles.items()}
        for block in blocks:
            frame = pl.DataFrame([_convert_for_sheet(cells) for cells in block.to_flat_frame(typed=True)])
            if row_index == 0:
                sheet.write_row(0, 0, block.get_header(frame))
            column_formats = [formats.get(dtype.base_type()) for dtype in frame.dtypes]
            text_frame = block.to_flat_frame(typed=False)
            for row, texts in zip(frame.iter_rows(), text_frame.iter_rows(), strict=True):
                row_index += 1
                for column, (cell, text, style) in enumerate(zip(row, texts, column_formats, strict=True)):
                    if cell is not None:
                        sheet.write(row_index, column, cell, style)
                    elif isinstance(text, str):  # NA or #DIV/0! among numbers
                        sheet.write_string(row_index, column, text)


def _convert_to_scalars(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_nested():
        encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
        return pl.Series(cells.name, [None if v is None else encode(v) for v in cells.to_list()], pl.String)
    if cells.dtype in (pl.Categorical, pl.Enum):
        return cells.cast(pl.String)
    if cells.dtype == pl.Binary:
        return cells.bin.encode("base64")
    return cells.dt.to_string("iso") if cells.dtype == pl.Duration else cells


def _convert_for_sheet(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.String and (cells.str.len_chars() > _MAX_CELL_CHARACTERS).any():
        raise ValueError(f"Column {cells.name!r} has text too long for a sheet. Write .csv or .parquet.")
    if cells.dtype.is_integer() and (cells.cast(pl.Float64).abs() >= 1e15).any():  # a sheet keeps 15 digits
        return cells.cast(pl.String)
    return cells.fill_nan(None) if cells.dtype.is_float() else cells


def _convert_to_numbers(cells: pl.Series, parser: ColumnParser) -> pl.Series:
    """Convert text to numbers, unless that would lose a leading zero, a unit or a footnote."""
    integers, floats = cells.cast(pl.Int64, strict=False), cells.cast(pl.Float64, strict=False)
    is_integer = integers.cast(pl.String).eq_missing(cells)
    if is_integer.all():
        return integers
    if cells.name in parser.parsed:
        has_footnotes = parser.cells[cells.name].null_count() > cells.null_count()
        is_lossy = has_footnotes or cells.str.contains(r"^0\d|[$€£¥%]|\d \D").any()
        return cells if is_lossy else parser.parsed[cells.name]
    is_exact = (is_integer & (floats.abs() < 1e15)) | floats.cast(pl.String).eq_missing(cells)
    is_number = is_exact | cells.str.to_lowercase().is_in(MISSING)
    return floats if parser.decimal == "." and floats.count() and is_number.all() else cells
