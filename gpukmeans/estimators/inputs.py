"""Converts user input to a source, and results back to the input's library and device."""

import math
from numbers import Real
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array

from gpukmeans.arrays import Array, convert_like, get_gpu_index, get_numpy_dtype, to_numpy
from gpukmeans.core.metrics import Metric
from gpukmeans.core.validation import MAX_MAGNITUDE, InputRange, validate_rows
from gpukmeans.data.source import Loader, Source, make_in_memory_source
from gpukmeans.data.streamed import StreamedSource, is_on_disk
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.dispatch import choose_backend
from gpukmeans.kernels.fixed_point import MagnitudeRange

MAX_LOADED_BYTES = 128 << 20  # an array on disk that is no larger, in the centers' dtype, is loaded
UNKNOWN_RANGE = InputRange(MagnitudeRange(MAX_MAGNITUDE, math.ulp(0.0)), None)


class Placement(NamedTuple):
    device: str = "auto"
    kernels: str = "auto"
    n_jobs: int | None = None


class ValidatedInput(NamedTuple):
    source: Source
    metric: Metric
    input_range: InputRange
    original_input: Array  # the user's array, or the NumPy array made of a frame or list

    def export(self, result: Array) -> Array:
        """`result` in the library and on the device of the input. For Dask, eager results are NumPy."""
        if isinstance(self.original_input, np.ndarray):
            return self.source.backend.download(result)
        if is_dask(result):
            return result
        if issparse(self.original_input) or is_dask(self.original_input) or is_on_disk(self.original_input):
            return self.source.backend.download(result)
        return convert_like(result, self.original_input)


def as_matrix(X: Any, sparse: bool = False) -> Array:
    """A non-empty 2-D array of real numbers. Arrays are not copied; `validate_rows` checks their values."""
    if np.ma.is_masked(X):
        raise ValueError("Input X has masked values: fill them or drop their rows.")
    if type(X) in (np.ndarray, np.memmap) and X.ndim == 2 and X.size and X.dtype.kind in "fiub":
        return X
    if is_dask(X):
        from gpukmeans.data.dask_local import as_dask_matrix

        X = as_dask_matrix(X)
    elif isinstance(X, np.ndarray) or not (compat.is_array_api_obj(X) or is_on_disk(X)):
        if any(getattr(dtype, "kind", "") == "M" for dtype in getattr(X, "dtypes", ())):
            raise ValueError("Input X has a column of dates: drop it, or turn it into numbers.")
        X = check_array(X, accept_sparse=sparse and "csr", ensure_all_finite=False, input_name="X")
        return X if X.dtype.kind in "fiub" else check_array(X, dtype=np.float64, ensure_all_finite=False)
    if X.ndim != 2 or 0 in X.shape:
        raise ValueError(f"Expected a 2D array with at least one row and column, got shape {tuple(X.shape)}.")
    if "complex" in str(X.dtype):
        raise ValueError("Complex data not supported.")
    if (is_dask(X) or is_on_disk(X)) and X.dtype.kind not in "fiub" and X.dtype.name != "bfloat16":
        raise ValueError(f"Input X holds {X.dtype}, not numbers.")
    return X


def is_dask(X: Any) -> bool:
    """Whether `X` is a Dask collection, found without importing Dask."""
    return type(X).__module__.startswith("dask")


def get_center_dtype(X: Array) -> np.dtype:
    """float32 for float32 and 16-bit floats, float64 otherwise."""
    dtype = np.dtype(np.float32) if "bfloat16" in str(X.dtype) else get_numpy_dtype(X)
    return np.dtype(np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64)


def prepare_input(
    X: Array,
    sample_weight: Any,
    metric: Metric,
    placement: Placement,
    k: int,
    passes: float,
    *,
    in_memory_feature: str | None = None,
    tuned_on_gpu: bool = False,
    single_pass: bool = False,
    output_columns: int = 0,
) -> ValidatedInput:
    """Validate the result of `as_matrix`, on a backend chosen for `passes` assignments to `k` centers.

    `in_memory_feature` names the option that needs all rows in memory, if there is one. With `single_pass`,
    rows that are not in memory are validated as they are read.
    """
    original_input, loader = X, Loader(metric.prepare, get_center_dtype(X))
    if is_on_disk(X):
        is_small = math.prod(X.shape) * loader.dtype.itemsize <= MAX_LOADED_BYTES
        X = np.asarray(X[:]) if is_small or (in_memory_feature and isinstance(X, np.ndarray)) else X
    if in_memory_feature and (is_dask(X) or is_on_disk(X)):
        kind = "Dask input" if is_dask(X) else f"this {type(X).__name__} on disk"
        raise ValueError(f"{in_memory_feature} needs all rows in memory, so it cannot take {kind}.")
    if single_pass and sample_weight is None:
        loader = loader._replace(validate=validate_rows)
    sample = X._meta if is_dask(X) else X
    name = X.dtype.char if isinstance(X.dtype, np.dtype) and get_gpu_index(sample) is None else str(X.dtype)
    job = ProblemSize(X.shape[0], X.shape[1], k, name, passes * metric.estimate_relative_time(X))
    if is_dask(X):
        source = _make_dask_source(X, sample_weight, loader, job, placement, single_pass)
    else:
        backend = choose_backend(
            X, job._replace(tuned_on_gpu=tuned_on_gpu, output_columns=output_columns), *placement
        )
        weights = _as_weights(sample_weight, X.shape[0])
        with backend.activated():
            if is_on_disk(X) or not (in_memory_feature or issparse(X) or backend.can_hold(X)):
                source = StreamedSource(X, weights, backend, loader, keeps_state=not single_pass)
            else:
                stored_rows, weights = loader.load_arrays(X, weights, backend)
                source = make_in_memory_source(stored_rows, weights, backend, loader.dtype)
    if loader.validate and source.in_memory_block is None:
        return ValidatedInput(source, metric, UNKNOWN_RANGE, original_input)
    with source.backend.activated():
        return ValidatedInput(source, metric, validate_rows(source), original_input)


def as_centers(centers: Any, name: str, dtype: np.dtype | None = None) -> np.ndarray:
    """A validated NumPy copy of the centers that the user passed as the parameter `name`."""
    host = to_numpy(as_matrix(centers))
    dtype = dtype or get_center_dtype(host)
    limit = min(MAX_MAGNITUDE, float(np.finfo(dtype).max))
    with np.errstate(over="ignore"):
        copy = np.array(host, dtype=dtype, order="C")
    if not -limit <= float(copy.min()) <= float(copy.max()) <= limit:
        row = (np.abs(copy, dtype=np.float64) <= limit).all(axis=1).argmin()
        raise ValueError(f"{name} contains NaN, infinity or a value beyond {limit:g} at row {row}.")
    return copy


def _make_dask_source(
    X: Array, sample_weight: Any, loader: Loader, job: ProblemSize, placement: Placement, single_pass: bool
) -> Source:
    from gpukmeans.data import dask_local
    from gpukmeans.data.dask_worker import BlockConfig

    if client := None if single_pass else dask_local.get_active_client():
        from gpukmeans.data import dask_distributed

        X, chunks = dask_distributed.persist_chunks(client, X)
    elif not loader.validate:
        X = dask_local.with_known_chunk_sizes(X)
    job = job._replace(n_rows=0 if math.isnan(X.shape[0]) else X.shape[0])
    if placement.device == "auto" and isinstance(X._meta, np.ndarray):
        placement = placement._replace(device="cpu")  # workers may share one GPU, and cannot detect that
    config = BlockConfig(loader, job, *placement)
    backend = choose_backend(None, job, "cpu", placement.kernels, placement.n_jobs)
    source = (
        dask_distributed.DistributedSource(client, X, chunks, backend, config)
        if client
        else dask_local.DaskSource(X, backend, config)
    )
    if is_dask(sample_weight):
        source.set_weights(_check_weights_shape(dask_local.as_dask_vector(sample_weight), X.shape[0]))
    elif sample_weight is not None:
        source.set_weights(to_numpy(_as_weights(sample_weight, X.shape[0])))
    return source


def _as_weights(sample_weight: Any, n_rows: int) -> Array | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        sample_weight = np.full(n_rows, sample_weight)
    if is_dask(sample_weight) or not compat.is_array_api_obj(sample_weight):
        sample_weight = np.asarray(sample_weight, np.float64)
    return _check_weights_shape(sample_weight, n_rows)


def _check_weights_shape(weights: Array, n_rows: int) -> Array:
    if weights.shape != (n_rows,):
        raise ValueError(
            f"sample_weight.shape == {tuple(weights.shape)}, expected {(n_rows,)}: one weight for each row."
        )
    return weights
