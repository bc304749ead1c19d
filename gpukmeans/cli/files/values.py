"""Parse a table's columns as numbers; errors give the location of the first invalid cell."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from gpukmeans.cli.files import numbers
from gpukmeans.cli.files.summary_rows import find_summary_rows
from gpukmeans.cli.files.table import Table, get_feature_names, is_vector, list_feature_names

_SAMPLE_CELLS = 2000
_DECIMAL_SAMPLE_CELLS = 20_000


@dataclass(frozen=True)
class ParsedRows:
    """The rows of a table that are clustered."""

    X: np.ndarray
    weights: np.ndarray | None
    row_mask: np.ndarray  # over the table's rows; true for those in X
    n_dropped: int  # rows dropped for a missing value
    parser: "ColumnParser"


class ColumnParser:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.cells = table.frame  # without footnotes
        if table.blank is not None and table.blank.any():
            self.cells = table.frame.select(pl.when(pl.Series(~table.blank)).then(pl.all()))
        self._text = self.cells.select(pl.col(pl.String))
        self._cast = self._text.select(pl.all().cast(pl.Float64, strict=False))
        self._cast_cache: dict[str, pl.Series | None] = {}
        self._normalized: dict[str, pl.Series] = {}
        self.parsed: dict[str, pl.Series] = {}

    def infer_kind(self, name: str) -> str:
        """Return "numbers", "empty", "text" or "not numbers". A few words do not make a column text."""
        cells = self.cells[name]
        if cells.null_count() == len(cells):
            return "empty"
        if cells.dtype != pl.String:
            return "numbers" if cells.dtype.is_numeric() or is_vector(cells.dtype) else "not numbers"
        if self.try_cast(name) is not None:
            return "numbers"
        text = numbers.normalize_cells(sample_cells(cells)).drop_nulls()
        if text.is_empty():
            text = self._normalize_column(name).drop_nulls()
        numeric = numbers.looks_numeric(text)
        numeric_cells, words = text.filter(numeric), text.filter(~numeric)
        if text.is_empty():
            return "empty"
        is_numeric = len(numeric_cells) >= len(words) or numeric_cells.n_unique() > words.n_unique()
        return "numbers" if is_numeric else "text"

    def try_cast(self, name: str) -> pl.Series | None:
        """Return the column as numbers if a cast parses every non-missing cell (the fast path), else None."""
        cells = self.cells[name]
        if cells.dtype != pl.String:
            return cells if cells.dtype.is_numeric() else None
        if name not in self._cast_cache:
            cast = self._cast[name]
            is_lossless = cast.null_count() == cells.null_count()
            self._cast_cache[name] = cast if is_lossless else numbers.cast_with_missing(cells)
        return self._cast_cache[name]

    def parse_column(self, name: str) -> pl.Series:
        """Return the column as numbers, null or NaN where missing."""
        if name not in self.parsed:
            self.parsed[name] = self._parse_uncached(name)
        return self.parsed[name]

    def parse_rows(self, columns: list[str], weight_column: str | None, drop_missing: bool) -> ParsedRows:
        table = self.table
        X = self._build_matrix(columns)
        weights = self._build_matrix([weight_column])[:, 0].astype(np.float64) if weight_column else None
        row_mask = np.ones(len(X), dtype=bool) if table.blank is None else ~table.blank
        for row in find_summary_rows(table, X, row_mask):
            warnings.warn(f"{table.source}: row {row + 1} is a summary row, and is skipped.", stacklevel=1)
            row_mask[row] = False
        n_rows = int(row_mask.sum())
        self._check_finite(X, list_feature_names(table.frame, columns), row_mask, drop_missing)
        if weight_column and weights is not None:
            self._check_finite(weights[:, None], [weight_column], row_mask, drop_missing)
            if (negative := row_mask & (weights < 0)).any():
                location = table.format_location(int(negative.argmax()), weight_column)
                raise ValueError(f"{location}: a weight cannot be negative.")
        if not row_mask.all():
            X, weights = X[row_mask], None if weights is None else weights[row_mask]
        return ParsedRows(X, weights, row_mask, n_rows - len(X), self)

    def _check_finite(self, X: np.ndarray, names: list[str], mask: np.ndarray, drop_missing: bool) -> None:
        """Raise on infinity. Raise on NaN too, or with `drop_missing` clear its row in `mask`."""
        if np.isfinite(X).all():
            return
        missing = np.isnan(X) & mask[:, None]
        invalid = np.isinf(X) if drop_missing else np.isinf(X) | missing
        if invalid.any():
            row, column = divmod(int(invalid.argmax()), X.shape[1])
            reason = "missing. Pass --missing drop to drop such rows" if missing[row, column] else "infinite"
            raise ValueError(f"{self.table.format_location(row, names[column])}: the value is {reason}.")
        mask &= ~missing.any(axis=1)

    def _build_matrix(self, columns: list[str]) -> np.ndarray:
        series = [self.parse_column(name) for name in columns]
        is_float32 = all(getattr(s.dtype, "inner", s.dtype) in (pl.Float16, pl.Float32) for s in series)
        dtype = pl.Float32 if is_float32 else pl.Float64
        if not any(is_vector(s.dtype) for s in series):
            return pl.DataFrame([s.cast(dtype) for s in series]).to_numpy(order="c")
        blocks = [
            s.cast(pl.Array(dtype, len(get_feature_names(s)))).to_numpy()
            if is_vector(s.dtype)
            else s.cast(dtype).to_numpy()[:, None]
            for s in series
        ]
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks)

    def _parse_uncached(self, name: str) -> pl.Series:
        cells = self.cells[name]
        if isinstance(cells.dtype, pl.List) and is_vector(cells.dtype):
            width = len(get_feature_names(cells))
            if (mismatches := (cells.list.len() != width).arg_true()).len():
                location = self.table.format_location(mismatches[0], name)
                raise ValueError(f"{location}: expected a list of {width} numbers.")
        if cells.dtype.is_numeric() or cells.dtype == pl.Boolean or is_vector(cells.dtype):
            return cells
        if cells.dtype != pl.String:
            raise ValueError(f"{self.table.source}: column {name!r} holds {cells.dtype} values, not numbers.")
        if not self.table.decimal:
            self._check_decimal_mark(cells)
        decimal = self.decimal
        if decimal == "." and (values := self.try_cast(name)) is not None:
            return values
        if decimal == "," and not cells.str.contains(".", literal=True).any():
            values = numbers.cast_with_missing(cells.str.replace(",", ".", literal=True))
            if values is not None:
                return values
        text = self._normalize_column(name)
        values = numbers.parse_numbers(text, decimal).alias(name)
        if (invalid := (values.is_null() & text.is_not_null()).arg_true()).len():
            row = invalid[0]
            if numbers.is_number(text[row]) and text[row] == cells[row].strip():
                reason = (
                    f"is invalid for the decimal mark {decimal!r}, set by --decimal or by the other "
                    "numbers. Use one number format throughout the file"
                )
            else:
                reason = "is not a number. Fix it, or choose other columns with --columns"
                reason += " (--skip-rows N skips titles or units at the top)" if row == 0 else ""
            raise ValueError(f"{self.table.format_location(row, name)}: {cells[row][:40]!r} {reason}.")
        return values

    @cached_property
    def decimal(self) -> str:
        """The decimal mark: from --decimal, else inferred from the cells, else from the separator."""
        if self.table.decimal:
            return self.table.decimal
        if self._comma_score or self.table.separator != ";":
            return "," if self._comma_score > 0 else "."
        names = self._list_formatted_columns()
        return "," if any(self.cells[name].str.contains(",").any() for name in names) else "."

    @cached_property
    def _comma_score(self) -> int:
        height, width = self._text.shape
        rows = self._text[:: 1 + height * width // _DECIMAL_SAMPLE_CELLS].rows()
        cells = pl.Series([cell for row in rows for cell in row], dtype=pl.String)
        if score := numbers.score_comma(numbers.normalize_cells(cells)):
            return score
        return sum(map(numbers.score_comma, map(self._normalize_column, self._list_formatted_columns())))

    def _list_formatted_columns(self) -> list[str]:
        """Return the numeric text columns that a cast cannot parse."""
        return [n for n in self._text.columns if self.try_cast(n) is None and self.infer_kind(n) == "numbers"]

    def _check_decimal_mark(self, cells: pl.Series) -> None:
        """Raise if the mark in 1,234 or 1.234 is ambiguous. A 567 in the same column suggests thousands."""
        subset = sample_cells(cells) if self._comma_score else cells
        ambiguous = subset.filter(subset.str.contains(r"^\D*[1-9]\d{0,2}[.,]\d{3}\D*$"))
        if ambiguous.is_empty():
            return
        cell, has_hundreds = ambiguous[0], subset.str.contains(r"^\D*\d{3}\D*$").any()
        if self._comma_score:  # this column may use a different format from the others
            is_ambiguous = has_hundreds and self.decimal in cell
            is_ambiguous = is_ambiguous and not numbers.score_comma(numbers.normalize_cells(subset))
        else:
            is_ambiguous = has_hundreds or ("," if self.table.separator == ";" else ".") not in cell
        if is_ambiguous:
            location = self.table.format_location((cells == cell).arg_true()[0], cells.name)
            raise ValueError(
                f"{location}: the mark in {cell!r} could be a decimal mark or a thousands separator. "
                "Specify the file's decimal mark: --decimal , or --decimal ."
            )

    def _normalize_column(self, name: str) -> pl.Series:
        if name not in self._normalized:
            self._normalized[name] = numbers.normalize_cells(self.cells[name])
        return self._normalized[name]


def sample_cells(cells: pl.Series) -> pl.Series:
    cells = cells.drop_nulls()
    return cells.sample(_SAMPLE_CELLS, seed=0) if len(cells) > _SAMPLE_CELLS else cells
