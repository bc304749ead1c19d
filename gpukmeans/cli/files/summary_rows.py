"""Detect summary rows (totals or means) at the end or the start of a table."""

import re

import numpy as np

from gpukmeans.cli.files.table import Table

_TOTAL = re.compile(r"\s*(grand )?(total[es]?|totaal|sum|summe|suma|gesamt\w*|合計|合计)\b", re.IGNORECASE)
_MEAN = re.compile(r"\s*(average|mean|mittelwert|moyenne|media|promedio|平均)\b", re.IGNORECASE)
_MAX_SUMMARY_ROWS = 2  # a total and a mean
_SAMPLE_ROWS = 100


def find_summary_rows(table: Table, X: np.ndarray, row_mask: np.ndarray) -> np.ndarray:
    """Return the indices of the last or first rows of a text file or sheet that summarize the others."""
    rows = np.flatnonzero(row_mask)
    if table.line_numbers is not None:
        for count in range(min(_MAX_SUMMARY_ROWS, len(rows) - 2), 0, -1):
            for candidates, others in (rows[-count:], rows[:-count]), (rows[:count], rows[count:]):
                body = X[others[0] : others[-1] + 1]
                if all(_is_summary_row(table.frame.row(row), X[row], body) for row in candidates):
                    return candidates
    return rows[:0]


def _is_summary_row(cells: tuple[object, ...], row: np.ndarray, body: np.ndarray) -> bool:
    def match_columns(expected: np.ndarray, tolerance: float) -> np.ndarray:
        return np.isclose(row, expected, rtol=tolerance, atol=0) & (row != 0) & np.isfinite(row)

    if any(_MEAN.match(str(cell)) for cell in cells):
        counts = np.maximum(1, (~np.isnan(body)).sum(axis=0))
        return bool(match_columns(np.nansum(body, axis=0) / counts, 5e-3).mean() > 0.5)
    if any(_TOTAL.match(str(cell)) for cell in cells):
        return bool(match_columns(np.nansum(body, axis=0), 1e-3).any())
    # An unlabeled total must match in most columns, and be too large to match by chance.
    is_large = np.abs(row) > 4 * np.fmax.reduce(np.abs(body[:: 1 + len(body) // _SAMPLE_ROWS]))
    return is_large.mean() > 0.5 and (is_large & match_columns(np.nansum(body, axis=0), 1e-4)).mean() > 0.5
