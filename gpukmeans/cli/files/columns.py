"""Select the columns to cluster, and record why each other column is excluded."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpukmeans.cli.files.id_columns import get_exclusion_reason, normalize_name
from gpukmeans.cli.files.table import Table, get_feature_names, list_feature_names
from gpukmeans.cli.files.values import ColumnParser


@dataclass(frozen=True)
class ColumnOptions:
    """The options that control column selection and missing values."""

    columns: str | None = None
    weights: str | None = None
    drop_missing: bool = False
    expected: Sequence[str] | None = None  # a saved model's column names


@dataclass(frozen=True)
class ColumnSelection:
    columns: list[str]
    names: list[str]  # one per feature: a vector column has several
    weights: str | None
    excluded: dict[str, str]


def select_columns(parser: ColumnParser, options: ColumnOptions) -> ColumnSelection:
    table = parser.table
    weights = find_column(table, options.weights) if options.weights else None
    candidates = [name for name in table.frame.columns if name != weights]
    if options.columns:
        requested = [options.columns] if options.columns in candidates else options.columns.split(",")
        columns = list(dict.fromkeys(find_column(table, name) for name in requested))
        if set(columns) == set(options.expected or ()):
            columns = list(options.expected or ())
        reasons = dict.fromkeys(candidates, "not in --columns")
    elif options.expected is not None and table.header is not None:
        column_of = {name: cells.name for cells in table.frame for name in get_feature_names(cells)}
        matches = (column_of.get(name) or find_column(table, name, False) for name in options.expected)
        columns = list(dict.fromkeys(matches))
        reasons = dict.fromkeys(candidates, "not in the model")
    else:
        indexed = enumerate(table.frame.columns)
        reasons = {name: get_exclusion_reason(parser, name, i) for i, name in indexed if name != weights}
        columns = [name for name in candidates if not reasons[name]]
        # A single integer column is the data, even if it is consecutive.
        if not columns and len(candidates) == 1 and reasons[candidates[0]] == "row numbers":
            columns = candidates
    used = set(columns)
    excluded = {name: reason for name, reason in reasons.items() if name not in used}
    if not columns:
        raise ValueError(
            f"{table.source} has no numeric column to cluster; it has "
            f"{format_excluded(excluded) or 'only weights'}. See --columns and --sep."
        )
    return ColumnSelection(columns, list_feature_names(table.frame, columns), weights, excluded)


def find_column(table: Table, query: str, by_position: bool = True) -> str:
    """Match `query` by exact name, then ignoring case and separators, then as a 1-based position."""
    names = table.frame.columns
    if query in names:
        return query
    if len(matches := [name for name in names if normalize_name(name) == normalize_name(query)]) == 1:
        return matches[0]
    if by_position and query.strip().isdecimal() and 1 <= int(query) <= len(names):
        return names[int(query) - 1]
    available = format_list([repr(name) for name in names])
    raise ValueError(f"{table.source} has no column {query!r}; it has {available}.")


def format_excluded(excluded: dict[str, str]) -> str:
    return format_list([f"{name} ({reason})" for name, reason in excluded.items()], 40)


def format_list(items: Sequence[str], max_count: int = 20) -> str:
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix
