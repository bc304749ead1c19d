"""The backend of a job: the handle through which it allocates arrays, gets kernels and uses threads."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import array_api_compat as compat
import numpy as np

from gpukmeans.arrays import Array, Namespace, get_namespace, get_storage_dtype, to_numpy
from gpukmeans.kernels import kernel_choice, threads
from gpukmeans.kernels.base import Kernels, ProblemSize

Interface = TypeVar("Interface", bound=Kernels)


@dataclass(eq=False)
class Backend:
    """An array library, one of its devices, and the kernels to run there."""

    xp: Namespace
    device: Any  # as `xp` names it
    name: str  # as users name it: "cpu", "cuda:0"
    kernels: str  # as requested: "auto", "portable" or "tuned"
    job: ProblemSize
    n_jobs: int | None = None
    ran_tuned: bool = field(default=False, init=False)
    _is_label_fixed: bool = field(default=False, init=False)

    def __str__(self) -> str:
        library = self.xp.__name__.rpartition(".")[2]
        return f"{self.name} ({library}), {'tuned' if self.ran_tuned else 'portable'} kernels"

    def get(self, interface: type[Interface]) -> Interface:
        """A new instance of `interface`: its tuned subclass, if `self.kernels` and the job select that."""
        tuned = self._select_tuned_class(interface) if self.kernels != "portable" else None
        if interface.sets_backend_label:
            self._is_label_fixed = True
            self.ran_tuned = tuned is not None
        elif not self._is_label_fixed:
            self.ran_tuned |= tuned is not None
        return (tuned or interface)(self)

    def _select_tuned_class(self, interface: type[Interface]) -> type[Interface] | None:
        if self.xp is not np:
            return None
        is_selected = (
            self.kernels == "tuned"
            or kernel_choice.is_large(interface, self.job)
            or (
                interface.is_bit_exact
                and kernel_choice.should_tune_small_job(interface, self.job, self._earlier_seconds)
            )
        )
        return kernel_choice.load_tuned_class(interface, self.job) if is_selected else None

    @functools.cached_property
    def _earlier_seconds(self) -> float:
        return kernel_choice.record_small_job(self.job)

    @functools.cached_property
    def threads(self) -> int:
        return threads.get_thread_count(self.n_jobs)

    def map_spans(
        self, kernel: Callable[..., Any], count: int, cycles_per_item: float, *args: Any, multiple: int = 1
    ) -> list[Any]:
        """`kernel(start, stop, *args)` over `range(count)`, in parallel.

        The split depends on the thread count, so the combined result must not depend on the split.
        """
        if count * cycles_per_item < 2 * threads.MIN_WORK_PER_TASK:
            return [kernel(0, count, *args)]
        tasks = threads.split_range(count, cycles_per_item, self.threads, multiple)
        return threads.run_tasks(lambda span: kernel(*span, *args), tasks, self.threads)

    def asarray(self, values: Array, dtype: Any = None) -> Array:
        """Convert `values` from any library or device to this one. `dtype` is a NumPy type."""
        if self.xp is np:
            return np.asarray(to_numpy(values), dtype=dtype)
        if not compat.is_array_api_obj(values) or get_namespace(values) is not self.xp:
            values = to_numpy(values)
        array = self.xp.asarray(values, device=self.device)
        return (
            array
            if dtype is None
            else self.xp.astype(array, getattr(self.xp, np.dtype(dtype).name), copy=False)
        )

    def store(self, X: Array) -> Array:
        """Convert rows to the layout that kernels read: on this device, in C order and a storage dtype."""
        X = self.asarray(X)
        return np.ascontiguousarray(X, get_storage_dtype(X.dtype)) if self.xp is np else X

    def download(self, array: Array) -> np.ndarray:
        """Copy `array` to the host, unless it is there already."""
        return to_numpy(array)

    def read(self, arrays: Sequence[Array], while_waiting: Callable[[], object]) -> Array:
        """Download arrays of one shape and dtype.

        A GPU calls `while_waiting` before it waits for them, so that its queue is not empty during the copy.
        """
        return arrays if self.xp is np else [to_numpy(array) for array in arrays]

    def can_hold(self, X: Array) -> bool:
        """Whether the device has enough free memory for `X` and the copies that kernels make."""
        return True

    def on_host(self) -> "Backend":
        """The CPU backend for the same job."""
        return self if self.xp is np else Backend(np, "cpu", "cpu", self.kernels, self.job, self.n_jobs)

    def zeros(self, shape: int | tuple[int, ...], dtype: Any = np.float64) -> Array:
        return self.xp.zeros(shape, dtype=getattr(self.xp, np.dtype(dtype).name), device=self.device)

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        """Make this device current, and limit BLAS to `n_jobs` threads."""
        with contextlib.nullcontext() if self.n_jobs is None else threads.limit_blas_threads(self.threads):
            yield
