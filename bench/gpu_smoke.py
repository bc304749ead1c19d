"""Stage smoke: the device report, and small fits that must give the CPU's labels."""

from functools import partial

import cupy
import numpy as np

from bench.gpu_results import Result
from bench.gpu_runner import Settings
from bench.workloads import generate_clustered
from gpukmeans import KMeans
from gpukmeans.kernels.report import describe_backends


def check_report(settings: Settings) -> Result:
    lines = describe_backends()
    is_available = any(line.startswith(f"cuda:0, {settings.kernels} kernels: available") for line in lines)
    return Result(status="passed" if is_available else "failed", message="\n".join(lines))


def check_fit(feature_count: int, k: int, dtype: str, metric: str, settings: Settings) -> Result:
    row_count, k = settings.scale_shape(20_000, k)
    X = generate_clustered(row_count, feature_count, groups=25).astype(dtype)
    fit = partial(KMeans, k, init=X[:k], max_iter=5, tol=0, metric=metric)
    expected = fit(device="cpu", kernels="portable").fit(X)
    rows = cupy.asarray(X)
    actual = fit(kernels=settings.kernels).fit(rows)
    np.testing.assert_array_equal(actual.labels_.get(), expected.labels_)
    np.testing.assert_array_equal(actual.predict(rows).get(), expected.labels_)
    np.testing.assert_allclose(actual.inertia_, expected.inertia_, rtol=1e-9)
    return Result(message=actual.backend_)


def check_seeding(settings: Settings) -> Result:
    row_count, k = settings.scale_shape(20_000, 40)
    X = generate_clustered(row_count, 32, groups=25).astype(np.float32)
    fit = partial(KMeans, k, max_iter=5, refine=False, random_state=0)
    expected = fit(device="cpu", kernels="portable").fit(X)
    actual = fit(device="cuda", kernels=settings.kernels).fit(X)
    np.testing.assert_allclose(actual.inertia_, expected.inertia_, rtol=0.2)  # the seeds may differ
    return Result(message=actual.backend_)


CASES = {
    "info": check_report,
    "small-float32": partial(check_fit, 128, 300, "float32", "euclidean"),
    "small-float16": partial(check_fit, 64, 64, "float16", "euclidean"),
    "small-float64": partial(check_fit, 3, 16, "float64", "euclidean"),
    "small-cosine": partial(check_fit, 48, 32, "float32", "cosine"),
    "small-seeding": check_seeding,
}
