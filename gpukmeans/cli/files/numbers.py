"""Parse formatted numbers: decimal commas, thousands separators, currency signs and units."""

import re
import unicodedata
from functools import cache

import polars as pl

MISSING = ["", "na", "n/a", "n.a.", "nan", "-nan", "null", "none", "<na>", "\\n", *"?.-–—"]
MISSING += ["#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"]  # a spreadsheet's errors

_EXPONENT = r"([eE][+-]?[0-9]+)?"
_NUMBER_PATTERNS = {
    ".": rf"[+-]?(([0-9]+|[1-9][0-9]{{0,2}}([, '’][0-9]{{3}})+)(\.[0-9]*)?|\.[0-9]+){_EXPONENT}",
    ",": rf"[+-]?(([0-9]+|[1-9][0-9]{{0,2}}([. '’][0-9]{{3}})+)(,[0-9]*)?|,[0-9]+){_EXPONENT}",
}
_ANY_NUMBER_PATTERN = "|".join(_NUMBER_PATTERNS.values())
_UNIT = r"(?:^-?([$€£¥] ?))|(?:[0-9]( ?[$€£¥%]| [^\s0-9]{1,8})$)"
_MAX_SCORED_CELLS = 2000


@cache
def is_number(cell: str) -> bool:
    """Whether `cell` is a number under either decimal mark, ignoring sign, currency and percent symbols."""
    text = unicodedata.normalize("NFKC", cell).replace("−", "-").strip().strip("$€£¥%()- ")
    return re.fullmatch(_ANY_NUMBER_PATTERN, text) is not None


def is_word(cell: str) -> bool:
    """Whether `cell` is neither numeric nor missing. `inf` is ambiguous (value or name), so it is not."""
    return cell.strip().lower() not in [*MISSING, "inf", "-inf"] and not is_number(cell)


def cast_with_missing(cells: pl.Series) -> pl.Series | None:
    """Cast to float64, allowing whitespace and missing-value markers. Return None if any other cell fails."""
    for subset in cells.head(100), cells:  # a short prefix rejects most text columns
        values = subset.cast(pl.Float64, strict=False)
        if values.null_count() > subset.null_count():
            values = subset.str.strip_chars().cast(pl.Float64, strict=False)
            if not subset.filter(values.is_null()).str.strip_chars().str.to_lowercase().is_in(MISSING).all():
                return None
    return values if values.count() else None


def normalize_cells(cells: pl.Series) -> pl.Series:
    """Strip whitespace and the column's unit, normalize minus signs, and set missing cells to null."""
    text = cells.str.normalize("NFKC").str.strip_chars().str.replace("−", "-", literal=True)
    text = text.set(text.str.to_lowercase().is_in(MISSING).fill_null(False), None)
    text = text.str.replace(r"^\(([^a-zA-Z]+)\)$|^([0-9.,]+)-$", "-${1}${2}")
    if unit := re.search(_UNIT, text.drop_nulls().head(1).str.join().item()):
        pattern = f"^(-?){re.escape(unit[1])}" if unit[1] else f"(){re.escape(unit[2])}$"
        unitless = text.str.replace(pattern, "${1}")
        if 2 * looks_numeric(unitless).sum() > unitless.count():
            return unitless
    return text


def looks_numeric(text: pl.Series) -> pl.Series:
    return _match_pattern(text, _ANY_NUMBER_PATTERN)


def parse_numbers(text: pl.Series, decimal: str) -> pl.Series:
    """Parse the output of `normalize_cells` as float64; null where invalid for the `decimal` mark."""
    thousands_mark = "." if decimal == "," else ","
    digits = text.str.replace_all(f"[{thousands_mark} '’]", "").str.replace(",", ".", literal=True)
    valid = _match_pattern(text, rf"{_NUMBER_PATTERNS[decimal]}|[+-]?(?i:inf(inity)?)")
    return pl.select(pl.when(valid).then(digits.cast(pl.Float64, strict=False))).to_series()


def score_comma(text: pl.Series) -> int:
    """Return the count of cells valid only with a decimal comma, minus those valid only with a point."""
    with_marks = text.filter(text.str.contains_any([".", ","])).head(_MAX_SCORED_CELLS)
    commas, points = (int(_match_pattern(with_marks, _NUMBER_PATTERNS[mark]).sum()) for mark in ",.")
    return commas - points


def _match_pattern(text: pl.Series, pattern: str) -> pl.Series:
    return text.str.contains(f"^(?:{pattern})$").fill_null(False)
