"""Read .npy and Parquet files, or a directory of them, one block at a time."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from gpukmeans.cli.files.table import Table, expand_vectors, get_feature_names
from gpukmeans.cli.outputs import SHARD_SUFFIXES

BLOCK_BYTES = 2**25


@dataclass(frozen=True)
class Shard:
    path: str
    n_rows: int
    row_bytes: int
    columns: tuple[str, ...]
    pandas_index: tuple[str, ...] = ()

    def split_blocks(self) -> list["Block"]:
        step = max(1, BLOCK_BYTES // self.row_bytes)
        return [Block(self, start, min(step, self.n_rows - start)) for start in range(0, self.n_rows, step)]


@dataclass(frozen=True)
class Block:
    shard: Shard
    start: int
    n_rows: int

    def read(self, expand: bool, columns: list[str] | None = None) -> Table:
        """Read as a table. An array is one vector column x, or with `expand` the columns x1, x2, ..."""
        path = self.shard.path
        if not _is_array(path):
            scan = pl.scan_parquet(path, glob=False).select(pl.col(columns or self.shard.columns))
            frame = _collect_frame(path, scan.slice(self.start, self.n_rows))
            index = self.shard.pandas_index
            return Table(path, frame, frame.columns, pandas_index=index, row_offset=self.start)
        frame = pl.DataFrame([pl.Series("x", self.read_array())])
        return Table(path, expand_vectors(frame) if expand else frame, None, row_offset=self.start)

    def read_array(self) -> np.ndarray:
        """Read this block of a .npy file as a contiguous array in native byte order."""
        rows = open_array(self.shard.path)[self.start : self.start + self.n_rows]
        dtype = np.float32 if rows.dtype == np.float16 else np.uint8 if rows.dtype == bool else rows.dtype
        return np.ascontiguousarray(rows, dtype=np.dtype(dtype).newbyteorder("="))


def find_shards(path: str) -> list[Shard]:
    """Return the file at `path`, or the directory's shards in natural order: part2 before part10."""
    paths = [Path(path)]
    if paths[0].is_dir():
        paths = [
            file
            for file in paths[0].rglob("*")
            if file.suffix.lower() in SHARD_SUFFIXES
            and file.is_file()
            and not any(name.startswith((".", "_")) for name in file.relative_to(path).parts)
        ]
        paths.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))
    if not paths:
        raise ValueError(f"The directory {path} holds no .npy or .parquet files.")
    if len({_is_array(str(file)) for file in paths}) > 1:
        raise ValueError(f"The directory {path} mixes .npy and Parquet files; use one format.")
    shards = [shard for shard in (_inspect_shard(str(file)) for file in paths) if shard.n_rows]
    if not shards:
        raise ValueError(f"{path} has no data rows.")
    first = shards[0]
    for shard in shards:
        if difference := set(shard.columns) ^ set(first.columns):
            name = min(difference)
            raise ValueError(f"{shard.path} and {first.path} have different columns: only one has {name!r}.")
    return [replace(shard, columns=first.columns) for shard in shards]


def open_array(path: str) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"{path} is not a readable .npy file of numbers: {error}") from None
    if array.ndim not in (1, 2) or array.dtype.kind not in "biuf" or 0 in array.shape[1:]:
        raise ValueError(f"{path} holds {array.dtype} of shape {array.shape}, not rows of numbers.")
    return array[:, None] if array.ndim == 1 else array


def _is_array(path: str) -> bool:
    return path.lower().endswith(".npy")


def _inspect_shard(path: str) -> Shard:
    if _is_array(path):
        array = open_array(path)
        names = tuple(f"x{i + 1}" for i in range(array.shape[1]))
        return Shard(path, len(array), len(names) * (4 if array.dtype in ("f2", "f4") else 8), names)
    Path(path).stat()  # raises a clearer FileNotFoundError than Polars
    scan = pl.scan_parquet(path, glob=False)
    n_rows = _collect_frame(path, scan.select(pl.len())).item()
    head = _collect_frame(path, scan.head(100))
    height = max(1, head.height)
    row_bytes = sum(max(4 * len(get_feature_names(c)), c.estimated_size() // height) for c in head)
    return Shard(path, n_rows, int(row_bytes) or 1, tuple(head.columns), _read_pandas_index(path))


def _read_pandas_index(path: str) -> tuple[str, ...]:
    with open(path, "rb") as file:  # Polars would treat the path as a glob pattern
        metadata = json.loads(pl.read_parquet_metadata(file).get("pandas", "{}"))
    return tuple(name for name in metadata.get("index_columns", ()) if isinstance(name, str))


def _collect_frame(path: str, scan: pl.LazyFrame) -> pl.DataFrame:
    try:
        return scan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ValueError(f"{path} is not a readable Parquet file: {str(error).splitlines()[0]}") from None
