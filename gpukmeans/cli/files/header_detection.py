"""Find the header and the first data row among a file's first rows, below any title or notes."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from gpukmeans.cli.files.numbers import is_number, is_word
from gpukmeans.cli.files.table import MAX_COLUMNS

SAMPLE_ROWS = 200

type Row = list[str]


@dataclass(frozen=True)
class Layout:
    width: int
    start: int  # the index of the first data row
    header: Row | None


def count_filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def is_comment(row: Row) -> bool:
    return bool(row) and row[0].startswith("# ")


def find_modal_width(rows: list[Row]) -> int:
    """Return the most common field count. Later rows win ties, because titles come first."""
    return Counter(len(row) for row in reversed(rows) if count_filled(row)).most_common(1)[0][0]


def find_layout(source: str, rows: list[Row], has_header: bool | None, ragged: bool = False) -> Layout:
    """Locate the header and data in `rows`. With `ragged`, a row may omit its trailing empty fields."""
    nonempty = [i for i, row in enumerate(rows) if count_filled(row) and not is_comment(row)]
    if not nonempty:
        raise ValueError(f"{source} has no data rows.")
    width = find_modal_width([rows[i] for i in nonempty])
    if width > MAX_COLUMNS:
        raise ValueError(f"{source} has {width:,} columns; the limit is {MAX_COLUMNS:,}. Save it as .npy.")
    if has_header is False:
        return Layout(width, nonempty[0], None)
    body = [rows[i] for i in nonempty[1:] or nonempty if len(rows[i]) == width]
    numeric = [c for c in range(width) if _is_mostly_numeric([row[c] for row in body])]
    header_index = nonempty[0] if has_header or not numeric else _find_header_row(source, rows, body, numeric)
    if header_index is None:
        start = next(i for i in nonempty if _has_numbers(rows[i], numeric))
        header_index = start - 1
        if not (ragged and header_index in nonempty and count_filled(rows[header_index]) > width):
            return Layout(width, start, None)
    header = list(rows[header_index])
    if is_comment(header):
        header[0] = header[0][1:].lstrip()
    if len(header) == width - 1 and _has_row_names(body):
        header.insert(0, "")  # R's write.table
    if not has_header and numeric and numeric[-1] >= len(header):
        raise ValueError(
            f"{source}: the header has {len(header)} fields, but the rows have {width}, as when numbers hold "
            "unquoted commas. Fix the file, or pass --header if the last columns have no names."
        )
    return Layout(max(width, len(header)), header_index + 1, header + [""] * (width - len(header)))


def _find_header_row(source: str, rows: list[Row], body: list[Row], numeric: list[int]) -> int | None:
    """Return the index of the row that best names the `numeric` columns, or None."""
    width = len(body[0])
    first = next((i for i, row in enumerate(rows) if len(row) == width and _is_data(row, numeric)), len(rows))
    row_names = _has_row_names(body)
    best, best_score, after_gap = None, (False, 0), False
    for i, row in enumerate(rows[:first]):
        after_gap = after_gap or not count_filled(row)
        names = [""] + row if row_names and len(row) == width - 1 else row
        named = [c for c in numeric if c < len(names) and names[c].strip()]
        is_title = (
            count_filled(row) == 1 and len(named) < len(numeric) and (len(numeric) > 2 or names[0].strip())
        )
        if not named or is_title or count_filled(row) > width:
            continue
        under_header = best == i - 1 and best_score >= (True, max(2, width - 1))
        if under_header and _has_numbers(row, numeric) and not _has_numbers(rows[i - 1], numeric):
            break  # a data row with one non-numeric cell
        score = (not is_comment(row), count_filled(row))
        if score > best_score or (score == best_score and (after_gap or is_comment(row))):
            best, best_score, after_gap = i, score, False

    if best is not None and best_score[0]:
        row = rows[best]
        if len(row) == width and _has_numbers(row, numeric) and not _count_numeric_names(row, body, numeric):
            word = next((c for c in numeric if is_word(row[c])), numeric[0])
            raise ValueError(
                f"{source}: row 1, column {word + 1} holds {row[word]!r}, but that row holds numbers too. "
                "Pass --header if it names the columns, or --skip-rows N to skip it."
            )
        return best
    if first < len(rows) and (count := _count_numeric_names(rows[first], body, numeric)):
        if count > 2 or not rows[first][0].strip():
            return first
        raise ValueError(
            f"{source}: the first row ({' '.join(rows[first])[:40]}) could be column names or data. "
            "Pass --header or --no-header."
        )
    if best is None and width == 2 and 0 < first < len(rows):
        above = rows[first - 1]  # `a,` is a header with an unnamed column; a title has several words
        best = first - 1 if count_filled(above) and len(above[0].split()) == 1 else None
    return best if best is not None and len(rows[best]) == width else None


def _count_numeric_names(row: Row, body: list[Row], numeric: list[int]) -> int:
    """Count the column names in `row` that are 0, 1, 2 (pandas), years or wavelengths; 0 if it is data."""
    columns = [c for c in numeric if re.fullmatch(r"\s*\d+([.,]\d+)?\s*", row[c])]
    others = [other for other in body if other is not row]
    if not columns or len(columns) < sum(is_number(row[c]) for c in numeric):
        return 0
    values = np.array([float(row[c].replace(",", ".")) for c in columns])
    steps, is_integer = np.diff(values), all(row[c].strip().isdecimal() for c in columns)
    if is_integer and values[0] == 0 and (steps == 1).all():
        min_rows, pattern = 10, r"-?\d+"
    elif is_integer and values[0] >= 1900 and values[-1] <= 2100 and (steps > 0).all():
        min_rows, pattern = 2, r"(19|20)\d\d"
    elif len(steps) > 6 and steps[0] and np.allclose(steps, steps[0], rtol=0.2):
        min_rows, pattern = 2, rf"\d{{{len(str(int(values[0])))}}}([.,]\d*)?"
    else:
        return 0
    if not row[0].strip() and all(other[0].strip() for other in others):  # the empty cell above the row names
        return len(values)
    matches_data = any(all(re.fullmatch(pattern, other[c].strip()) for c in columns[:3]) for other in others)
    is_sequence = len(values) > 1 or (len(row) == 1 and values[0] == 0)  # pandas names a single column 0
    return len(values) if is_sequence and len(others) >= min_rows and not matches_data else 0


def _is_mostly_numeric(cells: list[str]) -> bool:
    return 0 < sum(map(is_number, cells)) >= sum(map(is_word, cells))


def _has_numbers(row: Row, numeric: list[int]) -> bool:
    return any(c < len(row) and is_number(row[c]) for c in numeric)


def _is_data(row: Row, numeric: list[int]) -> bool:
    return not is_comment(row) and _has_numbers(row, numeric) and not any(is_word(row[c]) for c in numeric)


def _has_row_names(body: list[Row]) -> bool:
    """Whether the extra field in rows longer than the header is a row name, not a trailing separator."""
    cells = [row[0] for row in body]
    if not any(row[-1].strip() for row in body):
        return False
    return len(set(cells)) == len(cells) and all(cell.isdecimal() or not is_number(cell) for cell in cells)
