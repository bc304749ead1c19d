"""Open the command's FILE as a numeric dataset, in memory or streamed from disk."""

import os
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from gpukmeans.cli.files.columns import ColumnOptions, ColumnSelection, select_columns
from gpukmeans.cli.files.shards import Block, find_shards, open_array
from gpukmeans.cli.files.streamed import StreamedRows
from gpukmeans.cli.files.table import ReadOptions, Table, list_feature_names
from gpukmeans.cli.files.text import read_text
from gpukmeans.cli.files.values import ColumnParser, ParsedRows
from gpukmeans.cli.outputs import SHARD_SUFFIXES
from gpukmeans.standardize import Standardization

# Constant, not derived from free memory: streamed rows are seeded differently, which changes the result.
IN_MEMORY_BYTES = 2**28


class InMemoryDataset:
    """A table that is loaded into memory."""

    def __init__(self, table: Table, options: ColumnOptions) -> None:
        parser = ColumnParser(table)
        self.selection = select_columns(parser, options)
        self.rows = parser.parse_rows(self.selection.columns, self.selection.weights, options.drop_missing)
        self.X, self.weights, self.n_dropped = self.rows.X, self.rows.weights, self.rows.n_dropped
        self.table_shape, self.has_header = table.frame.shape, table.header is not None

    def iter_blocks(self, all_columns: bool) -> Iterator[ParsedRows]:
        yield self.rows

    def standardize(self) -> tuple[Any, Standardization]:
        standardization = Standardization.from_array(self.X)
        return standardization.apply(self.X), standardization


@dataclass(frozen=True)
class _BlockReader:
    blocks: list[Block]
    selection: ColumnSelection
    expand: bool
    drop_missing: bool
    validated: set[int] = field(default_factory=set)  # .npy blocks with no dropped rows: read directly

    def read_rows(self, index: int, all_columns: bool = False) -> ParsedRows:
        columns, weights = self.selection.columns, self.selection.weights
        needed = list(dict.fromkeys([*columns, weights] if weights else columns))
        table = self.blocks[index].read(self.expand, None if all_columns else needed)
        if list_feature_names(table.frame, columns) != self.selection.names:
            raise ValueError(f"{table.source}: expected {len(self.selection.names)} features per row.")
        return ColumnParser(table).parse_rows(columns, weights, self.drop_missing)

    def read_matrix(self, standardization: Standardization | None, index: int) -> np.ndarray:
        if index in self.validated:
            X = self.blocks[index].read_array()
        else:
            rows = self.read_rows(index)
            X = rows.X
            if rows.parser.table.header is None and not self.expand and rows.row_mask.all():
                self.validated.add(index)
        return standardization.apply(X) if standardization else X


class StreamedDataset:
    """Shards that are read from disk on every pass."""

    def __init__(self, blocks: list[Block], options: ColumnOptions, expand: bool) -> None:
        first = blocks[0].read(expand)
        self.selection = select_columns(ColumnParser(first), options)
        self._reader = _BlockReader(blocks, self.selection, expand, options.drop_missing)
        self._row_counts = [block.n_rows for block in blocks]
        self.table_shape = sum(self._row_counts), first.frame.width
        self.has_header = first.header is not None
        self.weights = None
        if options.drop_missing or options.weights:
            scanned = [(len(rows.X), rows.weights) for rows in self.iter_blocks(all_columns=False)]
            self._row_counts = [count for count, _ in scanned]
            self.weights = np.concatenate([w for _, w in scanned]) if options.weights else None
        self.n_dropped = self.table_shape[0] - sum(self._row_counts)
        self._dtype = self._reader.read_rows(0).X.dtype
        is_one_array = blocks[0].shard is blocks[-1].shard and not self.has_header
        can_memory_map = is_one_array and not expand and not self.n_dropped
        self.X = open_array(blocks[0].shard.path) if can_memory_map else self.stream_rows(None)

    def iter_blocks(self, all_columns: bool) -> Iterator[ParsedRows]:
        """Yield each block's rows; `all_columns` also reads the excluded columns."""
        return (self._reader.read_rows(index, all_columns) for index in range(len(self._row_counts)))

    def standardize(self) -> tuple[Any, Standardization]:
        standardization = Standardization.from_blocks(rows.X for rows in self.iter_blocks(all_columns=False))
        return self.stream_rows(standardization), standardization

    def stream_rows(self, standardization: Standardization | None) -> StreamedRows:
        read = partial(self._reader.read_matrix, standardization)
        return StreamedRows(read, self._row_counts, len(self.selection.names), self._dtype)


type Dataset = InMemoryDataset | StreamedDataset


def read_dataset(args: Namespace, expected: list[str] | None = None) -> Dataset:
    options = ColumnOptions(args.columns, args.weights, args.missing == "drop", expected)
    read_options = ReadOptions(**{option.name: getattr(args, option.name) for option in fields(ReadOptions)})
    expand = bool(args.columns or args.weights)
    dataset: Dataset | None = None
    if _is_sharded(args.file):
        on_cluster = bool(getattr(args, "scheduler", None))
        shards = find_shards(os.path.abspath(args.file) if on_cluster else args.file)
        size = sum(shard.n_rows * shard.row_bytes for shard in shards)
        if size > IN_MEMORY_BYTES or on_cluster:
            blocks = [block for shard in shards for block in shard.split_blocks()]
            dataset = StreamedDataset(blocks, options, expand)
            if on_cluster:  # Dask would serialize the entire memory map
                dataset.X = dataset.stream_rows(None)
    dataset = dataset or InMemoryDataset(read_table(args.file, read_options, expand), options)
    if not dataset.X.shape[0]:
        raise ValueError(f"{args.file}: every row has a missing value. Choose other columns with --columns.")
    return dataset


def read_table(path: str, read_options: ReadOptions, expand: bool = False) -> Table:
    if _is_sharded(path):
        tables = [Block(shard, 0, shard.n_rows).read(expand) for shard in find_shards(path)]
        frame = pl.concat([table.frame for table in tables], how="vertical_relaxed")
        return replace(tables[0], source=path, frame=frame)
    suffix = Path(path).suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        from gpukmeans.cli.files.sheet import read_sheet

        return read_sheet(path, read_options)
    if suffix in (".xls", ".ods", ".npz", ".zip", ".bz2", ".xz", ".zst", ".json", ".jsonl", ".pkl"):
        raise ValueError(f"{path}: {suffix} format is not supported. Use .csv, .xlsx, .parquet or .npy.")
    return read_text(path, read_options)


def _is_sharded(path: str) -> bool:
    return Path(path).is_dir() or Path(path).suffix.lower() in SHARD_SUFFIXES
