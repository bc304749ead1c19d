"""Out-of-core and distributed fits: files under a memory limit, Dask, and the cost model of docs/scale.md."""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from joblib import cpu_count

from bench.harness import compute_inertia, format_table, publish, time_call, time_jobs
from bench.workloads import build_parser, load_rows, sample_centers, sample_patches
from gpukmeans import KMeans

N_FEATURES, K, ITERATIONS = 384, 256, 20
COST_MODEL_SHAPES = [(20_000, 16, 16), (2_000_000, 16, 64), (200_000, 128, 1024), (50_000, 768, 1024)]
PARTS = ["disk", "dask", "dask-ml", "cost-model"]
FORMATS = {"memory map": "rows.npy", "HDF5": "rows.h5", "Zarr": "rows.zarr"}


def build_model(init: np.ndarray, iterations: int = ITERATIONS, **options: Any) -> KMeans:
    return KMeans(len(init), init=init, max_iter=iterations, tol=0, device="cpu", **options)


def generate_large_rows(n: int) -> np.ndarray:
    """Return image patches, each at eight brightness levels."""
    exposures = np.linspace(0.6, 1.3, 8, dtype=np.float32)
    return (exposures[:, None, None] * sample_patches(n // 8, (16, 24))).reshape(-1, N_FEATURES)


def write_array(path: Path, X: np.ndarray) -> None:
    if path.suffix == ".npy":
        np.save(path, X)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["rows"] = X
    else:
        import zarr

        zarr.create_array(path, data=X, chunks=(16_384, X.shape[1]), compressors=None)


def open_array(path: Path) -> Any:
    if path.suffix == ".npy":
        return np.load(path, mmap_mode="r")
    if path.suffix == ".h5":
        return h5py.File(path)["rows"]
    import zarr

    return zarr.open_array(path, mode="r")


def fit_with_limit(path: Path, init: np.ndarray, cap: int) -> tuple[float, float, np.ndarray]:
    """Limit this process to `cap` MiB; return the read time, the fit time and the centers."""
    resource.setrlimit(resource.RLIMIT_DATA, (cap << 20, cap << 20))
    X, step = open_array(path), 16_384
    build_model(init, 3, kernels="tuned").fit(np.array(X[:step]))

    def read() -> None:
        for first in range(0, X.shape[0], step):
            np.array(X[first : first + step], copy=isinstance(X, np.memmap) or None)

    seconds, model = time_call(partial(build_model(init).fit, X), 1)
    return time_call(read, 1).seconds, seconds, model.cluster_centers_


def compare_formats(X: np.ndarray, formats: list[str], cap: int) -> None:
    init = sample_centers(X, K)
    build_model(init, 3, kernels="tuned").fit(X[:16_384])
    in_memory, expected = time_call(partial(build_model(init).fit, X), 1)
    lines = []
    for name in formats:
        fresh_process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as directory, fresh_process:
            write_array(path := Path(directory, FORMATS[name]), X)
            read, seconds, centers = fresh_process.submit(fit_with_limit, path, init, cap).result()
        same = "yes" if np.array_equal(centers, expected.cluster_centers_) else "NO"
        reading = read * expected.n_iter_
        lines.append([name, in_memory, reading, seconds, f"{seconds / max(in_memory, reading):.2f}×", same])
    header = ["file", "in memory, s", "reads only, s", "from the file, s", "ratio", "same bits"]
    size = f"{len(X):,} × {N_FEATURES} float32 ({X.nbytes >> 20:,} MiB), k = {K}, cap {cap} MiB."
    publish("disk", f"{size}\n\n{format_table(header, lines)}")


@contextmanager
def start_client() -> Iterator[Any]:
    from distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": "ERROR"}
    with Client(n_workers=cpu_count(), threads_per_worker=1, **options) as client:
        yield client


def scatter_rows(client: Any, X: np.ndarray, chunks_per_worker: int = 2) -> Any:
    """Return `X` as a Dask array with the same number of rows on each worker."""
    import dask.array as da

    workers, chunks = list(client.nthreads()), []
    for i, part in enumerate(np.array_split(X, chunks_per_worker * len(workers))):
        future = client.scatter(part, workers[i % len(workers)], direct=True, hash=False)
        chunks.append(da.from_delayed(future, part.shape, X.dtype))
    return client.persist(da.concatenate(chunks))


def compare_with_memory(client: Any, X: np.ndarray) -> None:
    lines: list[list[object]] = []
    for divisor in (64, 16, 2):
        part = X[: len(X) // divisor]
        init, on_workers = sample_centers(part, K), scatter_rows(client, part)
        if not lines:
            build_model(init, 3, kernels="tuned").fit(on_workers)
        inputs = {"memory": part, "dask": on_workers}
        jobs = {name: partial(build_model(init).fit, rows) for name, rows in inputs.items()}
        local, remote = time_jobs(jobs, 2, budget=2).values()
        same = np.array_equal(local.result.cluster_centers_, remote.result.cluster_centers_)
        ratio, chunk = f"{remote.seconds / local.seconds:.2f}×", part.nbytes // on_workers.npartitions >> 20
        lines.append([len(part), chunk, local.seconds, remote.seconds, ratio, "yes" if same else "NO"])
    header = ["rows", "chunk, MiB", "in memory, s", "on Dask, s", "ratio", "same bits"]
    publish("dask", format_table(header, lines))


def compare_with_dask_ml(client: Any, shrink: int) -> None:
    from dask_ml.cluster import KMeans as Peer

    X, options = load_rows("table")[::shrink], {"max_iter": ITERATIONS, "random_state": 0}
    on_workers = scatter_rows(client, X)
    models = {"ours": KMeans(10, device="cpu", **options), "peer": Peer(10, **options)}
    models["ours"].fit(on_workers)
    Peer(2, init_max_iter=1, max_iter=1).fit(on_workers[:1000])  # both compile with Numba
    jobs = {name: partial(model.fit, on_workers) for name, model in models.items()}
    ours, peer = time_jobs(jobs, budget=3).values()
    our_inertia, peer_inertia = (compute_inertia(X, fit.result.cluster_centers_) for fit in (ours, peer))
    quality = our_inertia / peer_inertia
    line = ["table", peer.seconds, ours.seconds, f"{peer.seconds / ours.seconds:.1f}×", f"{quality:.4f}"]
    header = ["workload", "dask-ml, s", "gpukmeans, s", "speedup", "our inertia / theirs"]
    publish("dask-ml", format_table(header, [line]))


def time_iteration(X: Any, init: np.ndarray) -> float:
    """The median time of an iteration after the first two, which prepare the bounds."""
    ends = [time.perf_counter() for _ in build_model(init, 9, kernels="tuned").iter_fit(X)]
    return float(np.median(np.diff(ends)[1:]))


def check_cost_model(client: Any, shrink: int) -> None:
    workers = list(client.nthreads())

    def exchange(size: int) -> None:
        client.gather([client.submit(bytes, size, workers=worker, pure=False) for worker in workers])

    def time_exchange(size: int) -> float:
        return float(np.median([time_call(partial(exchange, size), 1).seconds for _ in range(9)]))

    latency = time_exchange(0)
    bandwidth = len(workers) * 2**24 / (time_exchange(2**24) - latency)
    lines = []
    for n, n_features, k in COST_MODEL_SHAPES:
        X = np.random.default_rng(0).standard_normal((max(n // shrink, 2 * k), n_features), np.float32)
        compute = time_iteration(X, X[:k])
        traffic = len(workers) * k * n_features * (4 + 2 * 8) / bandwidth
        measured = time_iteration(scatter_rows(client, X, 1), X[:k])
        seconds = compute, traffic, latency, compute + traffic + latency, measured
        lines.append([f"{len(X):,} × {n_features}, {k:,}", *(1e3 * part for part in seconds)])
    header = [f"{name}, ms" for name in ("compute", "traffic", "scheduler", "model", "measured")]
    markdown = format_table(["rows × features, k", *header], lines)
    publish("cost-model", f"Bandwidth: {bandwidth / 1e9:.2f} GB/s.\n\n{markdown}")


def main() -> None:
    options = build_parser(__doc__, workloads=False)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options.add_argument("--cap", type=int, default=672, metavar="MIB", help="memory limit for disk fits")
    arguments = options.parse_args()
    shrink, parts = arguments.shrink, set(arguments.parts)
    if parts & {"disk", "dask"}:
        X = generate_large_rows((arguments.cap << 20) // N_FEATURES // shrink)  # 4 times the cap in bytes
    if "disk" in parts:
        compare_formats(X, arguments.formats, arguments.cap)
    if parts - {"disk"}:
        with start_client() as client:
            if "dask" in parts:
                compare_with_memory(client, X)
            if "dask-ml" in parts:
                compare_with_dask_ml(client, shrink)
            if "cost-model" in parts:
                check_cost_model(client, shrink)


if __name__ == "__main__":
    main()
