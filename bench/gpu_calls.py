"""Stage calls: each public call on a large input, on the GPU, on the CPU and in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cupy
import numpy as np
from scipy import sparse

import gpukmeans
from bench.gpu_results import Result
from bench.gpu_runner import Settings
from bench.gpu_timing import format_shape, generate_rows, profile_kernels, time_job
from gpukmeans.arrays import get_namespace, to_numpy

GROUP_COUNT, SPARSE_ROW_LENGTH = 25, 50
MAX_RELATIVE_DIFFERENCE = 0.05  # seeds may differ between devices, and with them the local optimum


@dataclass
class Call:
    """`function(X, centers, **options)` makes the call; `centers` are the first k rows, on the host."""

    function: Callable[..., Any]
    shape: tuple[int, ...]
    k: int
    options: dict[str, Any] = field(default_factory=dict)
    torch_function: str | None = None  # in bench.gpu_torch; it takes X, k and `options`
    input_kind: str = "device"  # or "host" or "sparse"
    is_profiled: bool = True

    def __call__(self, settings: Settings) -> Result:
        device_rows, host_rows, centers = self._generate_input(settings)
        k, options = centers.shape[-2], {"kernels": settings.kernels, **self.options}
        run_on_gpu = partial(self.function, device_rows, centers, device="cuda", **options)
        gpu = time_job(run_on_gpu, settings)
        cpu = time_job(partial(self.function, host_rows, centers, device="cpu", **options), settings)
        actual, expected = summarize_result(gpu.result), summarize_result(cpu.result)
        difference = abs(actual - expected) / (abs(expected) or 1)
        row = {
            "shape, k": format_shape(host_rows.shape, k),
            "GPU, ms": 1000 * gpu.seconds,
            "CPU, ms": 1000 * cpu.seconds,
            "plain torch, ms": self._time_torch(device_rows, k, settings),
            "relative difference": f"{difference:.0e}" if difference else "0",
            "speed-up": cpu.seconds / gpu.seconds,
        }
        result = Result(title="Public calls, beside the CPU", row=row)
        if not difference <= MAX_RELATIVE_DIFFERENCE:
            result.status, result.message = "failed", f"the GPU gave {actual}, and the CPU {expected}"
        if self.is_profiled:
            result.profile = profile_kernels(run_on_gpu, settings)
        return result

    def _generate_input(self, settings: Settings) -> tuple[Any, Any, np.ndarray]:
        *batch_shape, row_count, feature_count = self.shape
        row_count, k = settings.scale_shape(row_count, self.k)
        if self.input_kind == "sparse":
            X = generate_sparse_rows(row_count, feature_count)
            return X, X, X[:k].toarray()
        batch_shape = [max(2, size // settings.shrink) for size in batch_shape]
        rows = generate_rows(int(np.prod([*batch_shape, row_count])), feature_count, GROUP_COUNT)
        rows = rows.reshape(*batch_shape, row_count, feature_count)
        X = rows.get()
        return X if self.input_kind == "host" else rows, X, X[..., :k, :].copy()

    def _time_torch(self, rows: cupy.ndarray, k: int, settings: Settings) -> float | None:
        if self.torch_function is None or settings.is_warm_up:
            return None
        import torch

        from bench import gpu_torch

        function = getattr(gpu_torch, self.torch_function)
        return (
            1000 * time_job(partial(function, torch.from_dlpack(rows), k, **self.options), settings).seconds
        )


def generate_sparse_rows(row_count: int, feature_count: int) -> sparse.csr_array:
    """Each row has one entry in each of `SPARSE_ROW_LENGTH` column ranges, skewed to the range's start."""
    rng, stride = np.random.default_rng(0), feature_count // SPARSE_ROW_LENGTH
    uniforms = rng.random((row_count, SPARSE_ROW_LENGTH), np.float32)
    columns = (uniforms**3 * stride).astype(np.int32) + stride * np.arange(SPARSE_ROW_LENGTH, dtype=np.int32)
    offsets = np.arange(0, columns.size + 1, SPARSE_ROW_LENGTH, dtype=np.int32)
    return sparse.csr_array((1 - uniforms.ravel() / 2, columns.ravel(), offsets), (row_count, feature_count))


def summarize_result(result: Any) -> float:
    """One number by which the results of two devices are compared."""
    for name in "lower_bound_", "inertia_":
        result = getattr(result, name, result)
    if isinstance(result, float):
        return result
    return float(np.abs(to_numpy(result[:: max(1, len(result) // 4096)])).mean(dtype=np.float64))


def fit_default(X: Any, centers: np.ndarray, **options: Any) -> Any:
    return gpukmeans.KMeans(len(centers), random_state=0, **options).fit(X)


def fit_lloyd(X: Any, centers: np.ndarray, **options: Any) -> Any:
    return gpukmeans.KMeans(len(centers), init=centers, tol=0, **options).fit(X)


def predict_labels(X: Any, centers: np.ndarray, **options: Any) -> Any:
    return gpukmeans.KMeans.from_centers(centers, **options).predict(X)


def compute_distances(X: Any, centers: np.ndarray, **options: Any) -> Any:
    return gpukmeans.KMeans.from_centers(centers, **options).transform(X)


def find_nearest_centers(X: Any, centers: np.ndarray, count: int, **options: Any) -> Any:
    return gpukmeans.KMeans.from_centers(centers, **options).nearest_centers(X, count).indices


def draw_seeds(X: Any, centers: np.ndarray, **options: Any) -> Any:
    return gpukmeans.kmeans_plusplus(X, len(centers), random_state=0, **options)[0]


def fit_minibatch(X: Any, centers: np.ndarray, **options: Any) -> Any:
    options |= {"max_no_improvement": None, "random_state": 0}
    return gpukmeans.MiniBatchKMeans(len(centers), init=centers, **options).fit(X)


def fit_partial_batches(X: Any, centers: np.ndarray, batch_count: int, **options: Any) -> Any:
    model = gpukmeans.MiniBatchKMeans(len(centers), init=centers, random_state=0, **options)
    batch_size = len(X) // batch_count
    for start in range(0, batch_count * batch_size, batch_size):
        model.partial_fit(X[start : start + batch_size])
    return model


def fit_soft(X: Any, centers: np.ndarray, **options: Any) -> Any:
    return gpukmeans.SoftKMeans(len(centers), init=centers, tol=0, **options).fit(X).cluster_centers_


def fit_mixture(X: Any, centers: np.ndarray, **options: Any) -> Any:
    options |= {"init_params": "random_from_data", "reg_covar": 0.1, "tol": 0, "random_state": 0}
    return gpukmeans.GaussianMixture(len(centers), **options).fit(X)


def fit_batched(X: Any, centers: np.ndarray, **options: Any) -> Any:
    return gpukmeans.kmeans_batched(X, centers.shape[1], centers, tol=0, **options).inertia


def fit_batched_default(X: Any, centers: np.ndarray, **options: Any) -> Any:
    return gpukmeans.kmeans_batched(X, centers.shape[1], random_state=0, **options).inertia


def fit_one_column(X: Any, centers: np.ndarray, device: str, **options: Any) -> Any:
    return gpukmeans.kmeans_1d(X, len(centers), **options)[2]  # runs on the device of X


def compute_silhouette(X: Any, centers: np.ndarray, **options: Any) -> Any:
    return gpukmeans.silhouette_score(X, get_namespace(X).arange(len(X)) % len(centers), **options)


def choose_cluster_count(X: Any, centers: np.ndarray, **options: Any) -> Any:
    return gpukmeans.choose_k(X, range(2, len(centers) + 1), **options).inertia


def compare_devices(row_count: int, feature_count: int, k: int, settings: Settings) -> Result:
    row_count, k = settings.scale_shape(row_count, k)
    X = generate_rows(row_count, feature_count, GROUP_COUNT).get()
    fit = partial(fit_lloyd, X, X[:k], max_iter=20, kernels=settings.kernels)
    row: dict[str, Any] = {"shape, k": format_shape(X.shape, k)}
    for device in "cpu", "cuda":
        row[f'"{device}", ms'] = 1000 * time_job(partial(fit, device=device), settings).seconds
    row['"auto" chooses'] = fit(device="auto").backend_.split()[0]
    return Result(title="20 iterations on host rows, by device", row=row)


# The sizes aim at 0.2 to 1 s on 16 CPU cores. A profile of many thousand launches would take longer.
CASES: dict[str, Callable[[Settings], Result]] = {
    "fit-device-rows": Call(fit_default, (500_000, 128), 256, is_profiled=False),
    "fit-host-rows": Call(fit_default, (500_000, 128), 256, input_kind="host", is_profiled=False),
    "predict": Call(predict_labels, (1_000_000, 128), 4096, {}, "predict_labels"),
    "transform": Call(compute_distances, (500_000, 128), 512, {}, "compute_distances"),
    "nearest_centers": Call(find_nearest_centers, (500_000, 128), 2048, {"count": 8}, "find_nearest_centers"),
    "kmeans_plusplus": Call(draw_seeds, (500_000, 128), 512),
    "cosine": Call(partial(fit_lloyd, metric="cosine"), (500_000, 128), 1024, {"max_iter": 10}, "fit_cosine"),
    "manhattan": Call(partial(fit_lloyd, metric="manhattan"), (500_000, 64), 64, {"max_iter": 5}),
    "sparse": Call(fit_lloyd, (200_000, 20_000), 64, {"max_iter": 10}, input_kind="sparse"),
    "minibatch": Call(fit_minibatch, (1_000_000, 128), 4096, {"batch_size": 65_536, "max_iter": 2}),
    "minibatch-partial_fit": Call(fit_partial_batches, (1_000_000, 128), 4096, {"batch_count": 8}),
    "soft": Call(fit_soft, (500_000, 64), 256, {"max_iter": 5, "beta": 0.1}, "fit_soft"),
    "mixture-full": Call(fit_mixture, (500_000, 32), 32, {"max_iter": 5}),
    "mixture-diag": Call(fit_mixture, (500_000, 64), 128, {"max_iter": 5, "covariance_type": "diag"}),
    "kmeans_batched": Call(fit_batched, (64, 16_384, 32), 256, {"max_iter": 10}, "fit_batched"),
    "kmeans_batched-default": Call(fit_batched_default, (2048, 1024, 16), 16),
    "kmeans_1d": Call(fit_one_column, (1_000_000, 1), 16),
    "silhouette_score": Call(compute_silhouette, (60_000, 64), 32, {}, "compute_silhouette"),
    "choose_k": Call(choose_cluster_count, (500_000, 32), 10, is_profiled=False),
    "auto-small": partial(compare_devices, 10_000, 16, 10),
    "auto-small-k": partial(compare_devices, 1 << 22, 16, 10),
    "auto-large-k": partial(compare_devices, 1 << 18, 128, 4096),
}
