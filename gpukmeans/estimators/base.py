"""What all estimators share: validation, backend choice, `fit`, `iter_fit`, pickling and saving."""

import functools
import inspect
import os
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import array_api_compat as compat
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import validate_data

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.core.loop import IterationResult
from gpukmeans.core.metrics import Metric, get_metric
from gpukmeans.data.streamed import Transformed, is_on_disk
from gpukmeans.estimators.checkpoint import Checkpoint, FitContext
from gpukmeans.estimators.inputs import Placement, ValidatedInput, as_matrix, is_dask, prepare_input
from gpukmeans.estimators.progress import with_progress
from gpukmeans.estimators.sklearn_private import Interval, StrOptions, validate_parameter_constraints
from gpukmeans.standardize import Standardization

TYPICAL_PASS_COUNT = 40  # of a fit, for choosing the device and kernels
TUNED_ON_GPU = ("euclidean", "cosine")  # the metrics of `KMeans` whose host rows may be sent to a GPU
INTERNAL_FILES = (os.path.dirname(__file__),)  # warnings point to the first caller outside these


class State(NamedTuple):
    """What `iter_fit` yields: an update's centers, and the sizes and inertia before it."""

    iteration: int
    centers: Array
    sizes: Array
    inertia: float


class Estimator(BaseEstimator):
    """Subclasses implement `_fit`."""

    _parameter_constraints: dict[str, list[Any]] = {
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "tol": [Interval(Real, 0, None, closed="left")],
        "verbose": ["verbose"],
        "random_state": ["random_state"],
        "checkpoint": [None, str, os.PathLike],
        "device": [str],
        "kernels": [StrOptions({"auto", "portable", "tuned"})],
        "n_jobs": [
            None,
            Interval(Integral, 1, None, closed="left"),
            Interval(Integral, None, -1, closed="right"),
        ],
    }
    # The private attributes that `save` stores: {key in the file: attribute name}. Keys must never change.
    _stored_private_attributes: dict[str, str] = {}
    _k_name = "n_clusters"  # the parameter that holds the number of centers

    max_iter: int
    verbose: int
    random_state: Any
    checkpoint: str | os.PathLike[str] | None
    device: str
    kernels: str
    n_jobs: int | None
    standardization_: Standardization | None = None  # if set, applied to the rows given to a fitted model

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model to the rows of `X`.

        Parameters
        ----------
        X : array of shape (n_samples, n_features)
            In memory, on disk or in Dask. It is never modified.
        y : ignored
        sample_weight : array of shape (n_samples,), optional
            Non-negative weights. An integer weight acts as that many copies of the row.

        Returns
        -------
        self

        Examples
        --------
        >>> from gpukmeans import KMeans
        >>> KMeans(2, init=[[0], [9]]).fit([[0], [1], [9]]).cluster_centers_.tolist()
        [[0.5], [9.0]]
        """
        rows = self._prepare_training_input(X, sample_weight)
        with rows.source.backend.activated():
            for _ in self._add_progress(self._fit(rows), rows):
                pass
        self._finish_fit(X, rows)
        return self

    def iter_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Iterator[State]:
        """Fit as `fit` does, one iteration at a time. The model is fitted once the iterator is exhausted.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        states : iterator of named tuples
            The `iteration` and its new `centers`, with the `sizes` and `inertia` under the previous centers.

        Examples
        --------
        >>> from gpukmeans import KMeans
        >>> [state.inertia for state in KMeans(2, init=[[0], [9]]).iter_fit([[0], [1], [9]])]
        [1.0, 0.5]
        """
        rows = self._prepare_training_input(X, sample_weight)

        def state(step: IterationResult) -> State:
            with rows.source.backend.activated():  # on the stream that made the step
                centers, sizes = (
                    rows.export(to_numpy(step.centers).copy()),
                    self._export_sizes(rows, step.sizes),
                )
            return State(step.iteration, centers, sizes, step.inertia)

        return (state(step) for step in self._iterate_fit(X, rows))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to a file, atomically. `gpukmeans.load` reads it.

        Parameters
        ----------
        path : str or path-like

        Examples
        --------
        >>> from gpukmeans import KMeans
        >>> KMeans.from_centers([[0], [10]]).save("clusters.model")
        """
        from gpukmeans.estimators.storage import save

        save(self, path)

    @classmethod
    @functools.cache
    def _get_param_names(cls) -> list[str]:
        """Cached, because reading the signature would take 10% of a small fit."""
        return super()._get_param_names()

    @classmethod
    @functools.cache
    def _get_default_params(cls) -> dict[str, Any]:
        parameters = inspect.signature(cls.__init__).parameters
        return {name: parameter.default for name, parameter in parameters.items()}

    def _validate_params(self) -> None:
        """Skips parameters at their defaults, because checking all would take 20% of a small fit."""
        defaults = self._get_default_params()
        items = self.get_params(False).items()
        changed = {name: value for name, value in items if value is not defaults.get(name, ...)}
        validate_parameter_constraints(self._parameter_constraints, changed, type(self).__name__)

    def _fit(self, rows: ValidatedInput) -> Iterator[IterationResult]:
        """Yield each step, then set the fitted attributes."""
        raise NotImplementedError

    @property
    def _k(self) -> int:
        return getattr(self, self._k_name)

    @property
    def _accepts_sparse(self) -> bool:
        return False

    @property
    def _in_memory_feature(self) -> str | None:
        """The name of the option that needs all training rows in memory, if there is one."""
        return None

    def _get_max_steps(self, rows: ValidatedInput) -> int:
        """The number of steps that together read the rows `max_iter` times."""
        return self.max_iter

    def _make_context(self, rows: ValidatedInput) -> FitContext:
        """The random state and the runs of one fit, resumed from `checkpoint` if there is one."""
        if self.checkpoint is None:
            return FitContext(self.random_state)
        if getattr(self, "warm_start", False):
            raise ValueError("checkpoint cannot be used with warm_start: both set the state to resume from.")
        return Checkpoint(self.checkpoint, {"model": type(self).__name__, **self.get_params()}, rows.source)

    def _get_metric(self, X: Any) -> Metric:
        return get_metric(getattr(self, "metric", "euclidean"), X)

    def _export_sizes(self, rows: ValidatedInput, sizes: Array) -> Array:
        """Cluster sizes as users see them."""
        return rows.export(sizes)

    def _prepare_input(
        self, matrix: Array, sample_weight: Any, passes: float, **options: Any
    ) -> ValidatedInput:
        placement, metric = Placement(self.device, self.kernels, self.n_jobs), self._get_metric(matrix)
        on_gpu = getattr(self, "metric", None) in TUNED_ON_GPU and not issparse(matrix)
        return prepare_input(
            matrix, sample_weight, metric, placement, self._k, passes, tuned_on_gpu=on_gpu, **options
        )

    def _prepare_training_input(self, X: Any, sample_weight: Any) -> ValidatedInput:
        self._validate_params()
        matrix, passes = as_matrix(X, self._accepts_sparse), min(self.max_iter + 10, TYPICAL_PASS_COUNT)
        rows = self._prepare_input(matrix, sample_weight, passes, in_memory_feature=self._in_memory_feature)
        if rows.source.n_rows < self._k:
            raise ValueError(f"n_samples={rows.source.n_rows} should be >= {self._k_name}={self._k}.")
        return rows

    def _iterate_fit(self, X: Any, rows: ValidatedInput) -> Iterator[IterationResult]:
        backend, steps = rows.source.backend, self._add_progress(self._fit(rows), rows)
        while True:
            with backend.activated():  # only while we run, not while the caller holds a step
                step = next(steps, None)
            if step is None:
                break
            yield step
        self._finish_fit(X, rows)

    def _add_progress(
        self, steps: Iterator[IterationResult], rows: ValidatedInput
    ) -> Iterator[IterationResult]:
        if not self.verbose:
            return steps
        return with_progress(steps, rows.source.n_rows * self.max_iter, self._get_max_steps(rows))

    def _finish_fit(self, X: Any, rows: ValidatedInput) -> None:
        """Runs last, so that a fit that fails or is abandoned leaves the model as it was."""
        self._check_features(X, rows.original_input, reset=True)
        self.backend_ = rows.source.describe_backend()
        self.__dict__.pop("standardization_", None)

    def _prepare_inference_input(
        self, X: Any, sample_weight: Any = None, passes: float = 1, output_columns: int = 0
    ) -> ValidatedInput:
        """Rows for a fitted model to label or score."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first.")
        matrix = as_matrix(X, self._accepts_sparse)
        self._check_features(X, matrix, reset=False)
        if self.standardization_ is not None:
            apply = self.standardization_.apply
            matrix = Transformed(matrix, apply) if is_on_disk(matrix) else apply(matrix)
        rows = self._prepare_input(
            matrix, sample_weight, passes, single_pass=True, output_columns=output_columns
        )
        if rows.source.in_memory_block is not None:
            rows.source.in_memory_block.cache_bytes_per_row = 0  # one pass has no use for bounds
        return rows

    def _check_features(self, X: Any, matrix: Array, reset: bool) -> None:
        """Record or compare the number and names of the features."""
        if is_dask(X):
            X = X._meta if hasattr(X, "columns") else matrix
        if (
            X is matrix
            and not hasattr(self, "feature_names_in_")
            and (reset or X.shape[1] == self.n_features_in_)
        ):
            self.n_features_in_: int = X.shape[1]  # the usual case, without scikit-learn's 0.1 ms
        else:
            validate_data(self, X, reset=reset, skip_check_array=True)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_features_in_")

    def __getstate__(self) -> dict[str, Any]:
        """A pickle opens without a GPU, and holds no lazy labels, which would reference all rows."""
        state = {name: value for name, value in super().__getstate__().items() if not is_dask(value)}
        return {name: to_numpy(value) if _is_array(value) else value for name, value in state.items()}


def _is_array(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0 and compat.is_array_api_obj(value)
