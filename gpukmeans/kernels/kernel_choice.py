"""The choice between portable and tuned kernels on the CPU. docs/architecture.md states the rule."""

from gpukmeans.arrays import get_storage_dtype
from gpukmeans.kernels import jit_cache
from gpukmeans.kernels.base import Kernels, ProblemSize
from gpukmeans.kernels.registry import CACHE_PROBES, PREDICTION_CACHE_PROBES, get_tuned_class

# All are estimates of the time that the portable kernels take.
LARGE_SECONDS = 0.25  # a job above this is large
MIN_FIT_SECONDS = 0.004  # a job below this does not trigger the import of Numba
LOAD_THRESHOLD_SECONDS = 0.3  # the total of small jobs that outweighs importing Numba
COMPILE_THRESHOLD_SECONDS = 5.0  # the total of small jobs that outweighs compiling

_small_job_seconds = 0.0
_loaded: set[tuple[type[Kernels], str, bool]] = set()  # interface, input dtype, and whether for a fit


def record_small_job(job: ProblemSize) -> float:
    """Add `job` to the total of this process, and return the total before it."""
    global _small_job_seconds
    earlier_seconds = _small_job_seconds
    _small_job_seconds += job.portable_seconds
    return earlier_seconds


def is_large(interface: type[Kernels], job: ProblemSize) -> bool:
    return job.portable_seconds * interface.threshold_divisor > LARGE_SECONDS


def load_tuned_class[T: Kernels](interface: type[T], job: ProblemSize) -> type[T] | None:
    """The tuned CPU implementation, or None if there is none that accepts `job`."""
    tuned = get_tuned_class("cpu", interface)
    if tuned is None or job.n_features > tuned.max_features:
        return None
    _loaded.add((interface, job.dtype, job.is_fit))
    return tuned


def should_tune_small_job(interface: type[Kernels], job: ProblemSize, earlier_seconds: float) -> bool:
    """Whether a small job, after others that total `earlier_seconds`, uses a bit-exact tuned kernel."""
    if (interface, job.dtype, job.is_fit) in _loaded or earlier_seconds > COMPILE_THRESHOLD_SECONDS:
        return True
    is_later_fit = earlier_seconds > 0 and job.portable_seconds > MIN_FIT_SECONDS
    if not (_loaded or is_later_fit or earlier_seconds > LOAD_THRESHOLD_SECONDS):
        return False  # one fit and a few predictions do not import Numba
    return is_compiled(interface, job)


def is_compiled(interface: type[Kernels], job: ProblemSize) -> bool:
    entries = (CACHE_PROBES if job.is_fit else PREDICTION_CACHE_PROBES).get(interface.__name__, ())
    dtype = get_storage_dtype(job.numpy_dtype)
    return any(all(jit_cache.is_compiled(probe, dtype) for probe in entry.split()) for entry in entries)
