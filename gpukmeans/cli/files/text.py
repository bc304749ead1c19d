"""Read delimited and whitespace tables, keeping every cell as text."""

import codecs
import csv
import gzip
import io
import re
import sys
import zlib
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from gpukmeans.cli.files import header_detection
from gpukmeans.cli.files.header_detection import SAMPLE_ROWS, Row, count_filled, is_comment
from gpukmeans.cli.files.numbers import is_number
from gpukmeans.cli.files.table import MAX_TEXT_BYTES, ReadOptions, Table, build_table

WHITESPACE = " "
_FIELD = r'"(?:[^"\\]|\\.|"")*"|\S+'
_SAMPLE_BYTES = 2**17


def read_text(path: str, options: ReadOptions) -> Table:
    source = "standard input" if path == "-" else path
    try:
        data = _read_bytes(path, source)
        data = data.decode(options.encoding).encode() if options.encoding else data
        return _parse_table(source, data, options)
    except UnicodeError:
        raise ValueError(
            f"{source} is not {options.encoding or 'UTF-8'} text. Specify its encoding, "
            "as in --encoding cp1252 or --encoding utf-16."
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{source} is a corrupt gzip file: {error}.") from None
    except csv.Error as error:
        raise ValueError(f"{source} is not a well-formed table: {error}.") from None


def _read_bytes(path: str, source: str) -> bytes:
    if path == "-" or Path(path).stat().st_size <= MAX_TEXT_BYTES:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file  # type: ignore[union-attr]
            data = io.BytesIO()
            while data.tell() <= MAX_TEXT_BYTES:
                if not data.write(stream.read(2**20)):
                    return data.getvalue()
    raise ValueError(
        f"{source} holds more than the limit of {MAX_TEXT_BYTES / 2**30:g} GiB of text. "
        "Save it as Parquet or .npy, which are streamed."
    )


def _parse_table(source: str, data: bytes, options: ReadOptions) -> Table:
    if data.find(b"\n", 0, _SAMPLE_BYTES) < 0:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\r\r\n" in data[:_SAMPLE_BYTES]:  # as Python's csv module often writes on Windows
        data = data.replace(b"\r\r\n", b"\n")
    stream = io.BytesIO(data)
    skip_count = len(list(islice(stream, options.skip_rows)))
    head = b"".join([*islice(stream, 20), *stream.readlines(_SAMPLE_BYTES)[:SAMPLE_ROWS]])
    lines = io.StringIO(head.decode("utf-8-sig"), newline="\n").readlines()
    separator = options.sep
    if lines and (hint := re.fullmatch(r"sep=(.)\s*", lines[0])):  # Excel's separator directive
        separator, lines[0] = separator or hint[1], "\n"
    separator = separator or _find_separator(source, lines, options)
    rows, ends = _split_fields(lines, separator)
    layout = header_detection.find_layout(source, rows, options.header, ragged=separator != WHITESPACE)
    skip_count += [0, *ends][layout.start]

    read = _read_whitespace_cells if separator == WHITESPACE else _read_delimited_cells
    frame, line_numbers = read(source, data, skip_count, layout.width, separator)
    table = build_table(source, frame, layout.header, line_numbers)
    assert table.blank is not None and table.line_numbers is not None
    if table.blank.any():  # keep rows of only separators, but drop empty lines
        keep = ~table.blank
        blank_lines = _split_lines(data).gather(table.line_numbers[table.blank] - 1)
        keep[table.blank] = blank_lines.str.strip_chars() != ""
        table.frame, table.blank = table.frame.filter(keep), table.blank[keep]
        table.line_numbers = table.line_numbers[keep]
    if table.frame.width == 1:  # in a single column, "" is a missing value
        table.blank = None
    table.separator, table.decimal = separator, options.decimal
    table.has_bom = data.startswith(codecs.BOM_UTF8) or options.encoding not in (None, "utf-8")
    return table


def _find_separator(source: str, lines: list[str], options: ReadOptions) -> str:
    """Return the separator that splits `lines` into the most numeric content."""
    content = [line.strip() for line in lines if line.strip() and not line.startswith("# ")]
    numbers_or_pairs = all(re.fullmatch(r"-?\d+(,\d+)?", line) for line in content[1:])
    if numbers_or_pairs and any("," in line for line in content[1:]):
        if options.decimal == ",":
            return ";"
        if "," not in content[0]:
            raise ValueError(
                f"{source}: {next(line for line in content if ',' in line)!r} could be one number or two. "
                "Pass --decimal , for one or --sep , for two."
            )

    def score_separator(separator: str) -> tuple[bool, int]:
        rows, _ = _split_fields(lines, separator)
        rows = [row for row in rows if count_filled(row) and not is_comment(row)]
        width = header_detection.find_modal_width(rows) if rows else 0
        cells = [cell for row in rows[-20:] if len(row) == width for cell in row[:50]]
        # Spaces inside the fields of a comma-separated file do not make it a whitespace table.
        if separator == WHITESPACE and any("," in cell and not is_number(cell) for cell in cells + rows[0]):
            return False, 0
        return width > 1, sum(len(cell.strip()) for cell in cells if is_number(cell))

    if not content:
        return ","
    scores = {separator: score_separator(separator) for separator in "\t;|,"}
    best = max(scores, key=lambda separator: scores[separator][1] * scores[separator][0])
    if not all(scores[best]):
        best = ","
    if best == "," and (spaced := score_separator(WHITESPACE))[0] and spaced > scores[best]:
        return WHITESPACE
    return best


def _split_fields(lines: list[str], separator: str) -> tuple[list[Row], list[int]]:
    """Return the rows in `lines`, and the line number on which each ends."""
    if separator == WHITESPACE:
        rows = [[cell.strip('"') for cell in re.findall(rf"^# +\S*|{_FIELD}", line)] for line in lines]
        return rows, list(range(1, len(lines) + 1))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    numbered = [(row, reader.line_num) for row in reader]
    return [row for row, _ in numbered], [end for _, end in numbered]


def _split_lines(data: bytes) -> pl.Series:
    try:
        return pl.read_lines(data).to_series()
    except pl.exceptions.PolarsError:
        data.decode()  # raises UnicodeDecodeError if that is the cause
        raise


def _read_whitespace_cells(
    source: str, data: bytes, skip_count: int, width: int, separator: str
) -> tuple[pl.DataFrame, np.ndarray]:
    lines = _split_lines(data)[skip_count:].str.strip_prefix("\ufeff")
    fields = lines.str.replace(r"^# .*", "").str.extract_all(_FIELD)
    counts = fields.list.len().to_numpy()
    line_numbers = skip_count + 1 + np.arange(len(fields))
    # Whitespace cannot represent an empty field, so a short line is ambiguous.
    if (mismatches := np.flatnonzero((counts != width) & (counts > 0))).size:
        raise _make_field_count_error(source, line_numbers[mismatches[0]], counts[mismatches[0]], width)
    columns = (pl.first().list.get(i, null_on_oob=True).alias(str(i)) for i in range(width))
    frame = fields.to_frame().select(columns)
    if b'"' in data:
        frame = frame.select(pl.all().str.replace(r'^"(.*)"$', "${1}").str.replace_all(r'\\"|""', '"'))
    return frame, line_numbers


def _read_delimited_cells(
    source: str, data: bytes, skip_count: int, width: int, separator: str
) -> tuple[pl.DataFrame, np.ndarray]:
    schema = {str(i): pl.String for i in range(width)}
    quoted = b'"' in data
    if not (quoted and f'{separator} "'.encode() in data):
        try:
            frame = pl.read_csv(
                data,
                has_header=False,
                separator=separator,
                schema=schema,
                skip_lines=skip_count,
                missing_columns="insert",
                raise_if_empty=False,
            )
        except (pl.exceptions.PolarsError, OSError):
            pass
        else:
            line_numbers = skip_count + 1 + np.arange(frame.height)
            if quoted and data.count(b"\n") > skip_count + frame.height:
                breaks = frame.select(pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True)))
                line_numbers[1:] += breaks.to_series().cum_sum().to_numpy()[:-1]
            return frame, line_numbers
    # Unlike Polars, the csv module accepts unescaped quotes (5" pipe) and reports line numbers.
    lines = islice(io.StringIO(data.decode("utf-8-sig"), newline="\n"), skip_count, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows, starts = [], [skip_count + 1]
    try:
        for row in reader:
            if count_filled(row[width:]):
                raise _make_field_count_error(source, starts[-1], len(row), width)
            rows.append([cell or None for cell in row[:width]] + [None] * (width - len(row)))
            starts.append(skip_count + reader.line_num + 1)
    except csv.Error as error:
        raise csv.Error(f"check the quotes on line {starts[-1]} ({error})") from None
    return pl.DataFrame(rows, schema=schema, orient="row"), np.array(starts[:-1])


def _make_field_count_error(source: str, line: int, count: int, width: int) -> ValueError:
    return ValueError(
        f"{source}: line {line} has {count} fields, but the table has {width}. "
        "Fix that line, or pass --sep or --skip-rows."
    )
