"""A file's unparsed cells, and the options for reading them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

MAX_TEXT_BYTES = 2**31
MAX_COLUMNS = 16_384
_MAX_FOOTNOTE_ROWS = 30


@dataclass(frozen=True)
class ReadOptions:
    """File format options; None means detect from the file."""

    sep: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    sheet: str | None = None
    encoding: str | None = None


@dataclass
class Table:
    source: str  # the file's name, for messages
    frame: pl.DataFrame  # every cell, under unique names
    header: list[str] | None  # the names exactly as in the file; None if it has no header
    line_numbers: np.ndarray | None = None  # each row's line in a text file or sheet
    blank: np.ndarray | None = None  # mask of empty and footnote rows: kept in the output, not clustered
    pandas_index: tuple[str, ...] = ()  # the columns that pandas recorded as its index
    row_offset: int = 0  # the index of this block's first row in its file
    separator: str | None = None
    decimal: str | None = None
    has_bom: bool = False  # Excel needs the byte-order mark to read UTF-8

    def format_location(self, row: int, column: str) -> str:
        line = "" if self.line_numbers is None else f" (line {self.line_numbers[row]})"
        return f"{self.source}: row {self.row_offset + row + 1}{line}, column {column!r}"


def make_unique_names(names: Iterable[str]) -> list[str]:
    """Strip `names`, replace empty ones with x1, x2, ..., and add a numeric suffix to duplicates."""
    trimmed = [name.strip() for name in names]
    reserved = set(trimmed)
    taken: dict[str, None] = {}
    for position, original in enumerate(trimmed, 1):
        stem = name = original or f"x{position}"
        count = 1
        while name in taken or (name != original and name in reserved):
            count += 1
            name = f"{stem}_{count}"
        taken[name] = None
    return list(taken)


def is_empty(columns: pl.Expr) -> pl.Expr:
    return columns.cast(pl.String).str.strip_chars().fill_null("") == ""


def build_table(source: str, frame: pl.DataFrame, header: list[str] | None, lines: np.ndarray) -> Table:
    """Build a table from a grid of cells, dropping columns that are both empty and unnamed."""
    blank = _find_blank_rows(frame)
    if blank.all():
        raise ValueError(f"{source} has no data rows.")
    original = header or [""] * frame.width
    indices = [i for i, name in enumerate(original) if name.strip() or frame[:, i].count()]
    original, frame = [original[i] for i in indices], frame[:, indices]
    frame.columns = make_unique_names(original)
    if frame.width > 1:
        blank[_find_footnotes_start(frame, blank) :] = True
    return Table(source, frame, original if header else None, lines, blank)


def _find_footnotes_start(frame: pl.DataFrame, blank: np.ndarray) -> int:
    """Return the row where footnotes start: single-cell rows of several words, after a blank row."""
    start = frame.height
    for i in range(frame.height - 1, max(0, frame.height - _MAX_FOOTNOTE_ROWS), -1):
        first, *others = frame.row(i)
        if blank[i]:
            start = i
        elif any(cell is not None for cell in others) or not re.search(r"[^\W\d]\S* +\S", str(first)):
            break
    return start


def _find_blank_rows(frame: pl.DataFrame) -> np.ndarray:
    # Test the first column alone, which rejects nearly every row.
    blank = frame.select(is_empty(pl.first())).to_series().to_numpy(writable=True)
    if blank.any():
        blank[blank] = frame.filter(blank).select(pl.all_horizontal(is_empty(pl.all()))).to_series()
    return blank


def is_vector(dtype: pl.DataType) -> bool:
    """Whether each cell is a list of numbers, as in an embedding column."""
    return isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_numeric()


def get_feature_names(cells: pl.Series) -> list[str]:
    """Return the column's feature names: its own name, or one per element of a vector."""
    if not is_vector(cells.dtype):
        return [cells.name]
    width = cells.dtype.size if isinstance(cells.dtype, pl.Array) else len(cells.first(ignore_nulls=True))  # type: ignore[arg-type]
    return [f"{cells.name}{i}" for i in range(1, width + 1)]


def list_feature_names(frame: pl.DataFrame, columns: Iterable[str]) -> list[str]:
    return [name for column in columns for name in get_feature_names(frame[column])]


def expand_vectors(frame: pl.DataFrame) -> pl.DataFrame:
    """Replace each vector column with one column per element."""
    columns: list[pl.Series] = []
    for cells in frame:
        if is_vector(cells.dtype):
            names = get_feature_names(cells)
            arrays = cells.cast(pl.Array(cells.dtype.inner, len(names)))  # type: ignore[attr-defined]
            columns.extend(arrays.arr.to_struct(names).struct.unnest())
        else:
            columns.append(cells)
    names = make_unique_names(cells.name for cells in columns)
    return pl.DataFrame([cells.alias(name) for cells, name in zip(columns, names, strict=True)])
