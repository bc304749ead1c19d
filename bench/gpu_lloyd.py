"""Stage lloyd: fits on device rows beside FlashLib, and the phases of a default fit."""

from collections.abc import Callable
from functools import cache, partial

import cupy
import numpy as np

from bench import workloads
from bench.gpu_results import Result
from bench.gpu_runner import Settings
from bench.gpu_timing import format_shape, generate_rows, profile_kernels, time_job
from gpukmeans import KMeans, kmeans_plusplus

type Input = tuple[cupy.ndarray, np.ndarray]  # float32 rows and initial centers

ITERATION_COUNT, CONVERGENCE_ITERATION_COUNT = 20, 300
INERTIA_ROW_COUNT = 50_000
# Rows, features, k and iterations of FlashLib's own benchmarks.
FLASHLIB_SHAPES = [(8192, 128, 1024, 30), (1 << 20, 64, 64, 30), (1 << 20, 128, 4096, 5)]
SMALL_K_SHAPES = [(1 << 24, 16, 10), (1 << 23, 64, 64), (1 << 22, 128, 16)]


@cache
def load_workload(name: str, settings: Settings, k: int | None = None) -> Input:
    X = workloads.load_rows(name)
    row_count, k = settings.scale_shape(len(X), k or workloads.WORKLOADS[name][0])
    X = np.ascontiguousarray(X[:: len(X) // row_count])
    return cupy.asarray(X), workloads.sample_centers(X, k)


def generate_normal_input(row_count: int, feature_count: int, k: int, settings: Settings) -> Input:
    row_count, k = settings.scale_shape(row_count, k)
    rows = generate_rows(row_count, feature_count)
    return rows, rows[:k].get()


def fit_from_centers(rows: cupy.ndarray, centers: np.ndarray, max_iter: int, settings: Settings) -> KMeans:
    return KMeans(len(centers), init=centers, max_iter=max_iter, tol=0, kernels=settings.kernels).fit(rows)


def compare_with_flashlib(
    title: str, load_input: Callable[[Settings], Input], dtype: str, max_iter: int, settings: Settings
) -> Result:
    """FlashLib runs as many iterations as this library does, from the same centers."""
    import torch
    from flashlib import flash_kmeans

    rows, centers = load_input(settings)
    rows, centers = rows.astype(dtype, copy=False), centers.astype(dtype)
    fit = partial(fit_from_centers, rows, centers, max_iter, settings)
    ours = time_job(fit, settings)
    iteration_count = ours.result.n_iter_

    tensor = torch.from_dlpack(rows)
    initial = torch.from_numpy(centers).to(tensor)
    fit_flashlib = partial(flash_kmeans, tensor, len(centers), max_iters=iteration_count)
    theirs = time_job(lambda: fit_flashlib(init_centroids=initial.clone()), settings)  # it overwrites them

    def compute_inertia(fitted_centers: torch.Tensor) -> float:
        distances = torch.cdist(tensor[:INERTIA_ROW_COUNT].double(), fitted_centers.double())
        return distances.amin(dim=1).square().sum().item()

    ratio = compute_inertia(theirs.result[1]) / compute_inertia(
        torch.from_dlpack(ours.result.cluster_centers_)
    )
    row = {
        "shape, k": format_shape(rows.shape, len(centers)),
        "iterations": iteration_count,
        "ours, ms": 1000 * ours.seconds,
        "FlashLib, ms": 1000 * theirs.seconds,
        "FlashLib inertia / ours": f"{ratio:.4f}",
        "speed-up": theirs.seconds / ours.seconds,
    }
    return Result(title=title, row=row, profile=profile_kernels(fit, settings))


def time_default_fit(name: str, settings: Settings) -> Result:
    """Refinement is the time of the default fit that its seeding and iterations do not account for."""
    rows, centers = load_workload(name, settings)
    k, options = len(centers), {"random_state": 0, "kernels": settings.kernels}
    seed = partial(kmeans_plusplus, rows, k, **options)
    seeding = time_job(seed, settings)
    seeds = seeding.result[0].get()
    iterations = time_job(lambda: KMeans(k, init=seeds, **options).fit(rows), settings)
    default = time_job(lambda: KMeans(k, **options).fit(rows), settings)
    row = {
        "shape, k": format_shape(rows.shape, k),
        "iterations": iterations.result.n_iter_,
        "seeding, ms": 1000 * seeding.seconds,
        "iterations, ms": 1000 * iterations.seconds,
        "refinement, ms": 1000 * max(0.0, default.seconds - seeding.seconds - iterations.seconds),
        "default fit, ms": 1000 * default.seconds,
    }
    return Result(title="Phases of a default fit", row=row)


def compare_with_memory_read(row_count: int, feature_count: int, k: int, settings: Settings) -> Result:
    import torch

    rows, centers = generate_normal_input(row_count, feature_count, k, settings)
    short, long = (
        time_job(partial(fit_from_centers, rows, centers, n, settings), settings) for n in (10, 40)
    )
    iteration = (long.seconds - short.seconds) / max(1, long.result.n_iter_ - short.result.n_iter_)
    read = time_job(torch.from_dlpack(rows).sum, settings).seconds
    row = {
        "shape, k": format_shape(rows.shape, len(centers)),
        "one of iterations 11 to 40, ms": 1000 * iteration,
        "one read, ms": 1000 * read,
        "ratio": iteration / read,
    }
    return Result(title="Small k, beside one read of the rows", row=row)


def build_cases() -> dict[str, Callable[[Settings], Result]]:
    cases = {}
    for name in workloads.WORKLOADS:
        cases[f"float32-{name}"] = partial(
            compare_with_flashlib, "float32 Lloyd", partial(load_workload, name), "float32", ITERATION_COUNT
        )
    for dtype in "float32", "float16":
        for number, (*shape, max_iter) in enumerate(FLASHLIB_SHAPES, 1):
            load_input = partial(generate_normal_input, *shape)
            cases[f"{dtype}-normal{number}"] = partial(
                compare_with_flashlib, f"{dtype} Lloyd", load_input, dtype, max_iter
            )
    for name, k in ("patch128", 1024), ("patch128", 4096), ("gpt2", 1024):
        cases[f"converged-{name}-{k}"] = partial(
            compare_with_flashlib,
            "float16 at large k, to convergence",
            partial(load_workload, name, k=k),
            "float16",
            CONVERGENCE_ITERATION_COUNT,
        )
    for shape in SMALL_K_SHAPES:
        cases[f"bandwidth-{shape[1]}"] = partial(compare_with_memory_read, *shape)
    return cases | {f"default-{name}": partial(time_default_fit, name) for name in workloads.WORKLOADS}


CASES = build_cases()
