"""Detect numeric columns that identify rows instead of measuring them: ids, row numbers and dates.

The name alone is never sufficient: `ID` may be an inner diameter, and `phone_calls` is a count.
"""

import re
import unicodedata

import numpy as np
import polars as pl

from gpukmeans.cli.files.table import is_vector
from gpukmeans.cli.files.values import ColumnParser, sample_cells

_ENTITY = (
    "(account|case|client|company|customer|employee|invoice|item|member|order|part|participant|patient|"
    "person|plot|product|record|ref|reference|respondent|sample|serial|site|station|store|student|subject|"
    "ticket|transaction|user|phone)"
)
_ID = re.compile(
    rf"id( .*)?|(.* )?(ids?|uuid|guid|identifier|sku|isbn|ean|upc|fips|geoid|zip|zipcode|postcode|plz)( \d+)?"
    rf"|(.* )?{_ENTITY} ?(id|no|nr|num|number|key)"
    r"|(?!.* of code)(.* |bar)?code( number)?|.*nummer|(tele)?phone"
)
# These names mean an id only if the values are unique: siteid, Patient, Kunden-Nr.
_KEY = re.compile(rf"{_ENTITY}|.*id|.+ (no|nr|key)")
_WORD_ENDING_IN_ID = re.compile(r".*(aid|acid|bid|grid|mid|lipid|fluid|liquid|solid|valid|covid|hybrid|roid)")
_DATE = re.compile(r"date( .*)?|(.* )?(?<!to )(date|datetime|timestamp|datum|fecha)")
_ROW_NAMES = re.compile(r"row ?names?|unnamed 0( \d+)?|index level \d+")
_COUNTER = re.compile(r"index|idx|row|row ?(no|num|number)|no|nr|s no|sl no|sr no|obs")
_MIN_SEQUENCE_LENGTH = 10  # fewer rows can be consecutive by chance
_MIN_SUBSET_LENGTH = 50  # fewer values can be unique by chance
_MIN_DATE = 10_000  # as a spreadsheet serial date; 20240131 and Unix times are larger


def normalize_name(name: str) -> str:
    """Convert a column name to lowercase words: "site id" for SiteID and site_id."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def get_exclusion_reason(parser: ColumnParser, name: str, index: int) -> str:
    """Return why the column is excluded by default, or "" if it is clustered."""
    header, cells = parser.table.header, parser.cells[name]
    title = normalize_name(header[index]) if header else ""
    if is_vector(cells.dtype):
        return ""
    if _ROW_NAMES.fullmatch(title) or (header and index == 0 and not header[0].strip()):
        return "row names"
    if name in parser.table.pandas_index:
        return "row names"
    if _is_earlier_label(header or [], index) or (title == "cluster" and _is_integer_valued(cells)):
        return "earlier labels"
    if _ID.fullmatch(title) and _is_integer_valued(cells):
        return "id"
    if _DATE.fullmatch(title) and (_sample_floats(cells) >= _MIN_DATE).all():
        return "date"
    if (kind := parser.infer_kind(name)) != "numbers":
        return kind
    if (numeric := parser.try_cast(name)) is None or (numeric[0] or 0) % 1 > 0:
        return ""
    if cells.dtype == pl.String and _is_zero_padded(cells):
        return "id"
    if (keys := _get_unique_integers(numeric)) is None:
        return ""
    if _KEY.fullmatch(title) and not _WORD_ENDING_IN_ID.fullmatch(title):
        return "id"
    return "row numbers" if _is_row_numbers(keys, title, index) else ""


def _is_earlier_label(header: list[str], index: int) -> bool:
    """Whether a column is one of a pair that --labels added."""
    pairs = (",".join(header[start : start + 2]) for start in (index - 1, index))
    return any(re.fullmatch(r"cluster(_\d+)?,distance(_\d+)?", pair) for pair in pairs)


def _is_integer_valued(cells: pl.Series) -> bool:
    return not (_sample_floats(cells) % 1 != 0).any()


def _is_row_numbers(keys: np.ndarray, title: str, index: int) -> bool:
    is_ascending = bool((np.diff(keys) > 0).all())
    if _COUNTER.fullmatch(title):
        return index == 0 or is_ascending
    if len(keys) < _MIN_SEQUENCE_LENGTH or title in ("age", "year"):
        return False
    if np.ptp(keys) + 1 != len(keys):
        return index == 0 and _is_subset_of_row_numbers(keys)
    # A first column may start anywhere, and the table may have been sorted by another since.
    return index == 0 or (keys[0] in (0, 1) and is_ascending)


def _is_subset_of_row_numbers(keys: np.ndarray) -> bool:
    """Detect the index of a filtered frame. A measurement this dense would repeat or be evenly spaced."""
    is_dense = len(keys) >= _MIN_SUBSET_LENGTH and keys.min() >= 0 and keys.max() < 4 * len(keys)
    return bool(is_dense and keys.min() < 20 and np.ptp(np.diff(np.sort(keys))))


def _get_unique_integers(numeric: pl.Series) -> np.ndarray | None:
    """Return the non-null values if all are unique integers, else None."""
    keys = numeric.drop_nulls().cast(pl.Float64).to_numpy()
    for subset in keys[:100], keys:  # a short prefix rejects nearly every column
        if (subset != np.floor(subset)).any() or not np.diff(np.sort(subset)).all():
            return None
    return keys


def _sample_floats(cells: pl.Series) -> pl.Series:
    """Return a sample of the numeric cells, as float64."""
    cells = sample_cells(cells)
    if cells.dtype == pl.String:
        cells = cells.str.strip_chars().str.replace(r",(\d\d?|\d{4,})$", ".${1}")
    elif not cells.dtype.is_numeric():
        return pl.Series([], dtype=pl.Float64)
    return cells.cast(pl.Float64, strict=False).drop_nulls().drop_nans()


def _is_zero_padded(cells: pl.Series) -> bool:
    head = cells.drop_nulls().head(1000)
    return head.str.contains(r"^\s*0\d\d").any() and head.str.contains(r"^\s*\d+\s*$").all()
