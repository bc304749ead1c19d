"""What makes a whole fit fast on a GPU: tilings, partial passes, queued iterations and refinement."""

import itertools

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans import KMeans, kmeans_batched
from gpukmeans.arrays import to_numpy
from gpukmeans.core.breathing import breathe, run_local_search
from gpukmeans.datasets import blobs
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.dispatch import choose_backend
from gpukmeans.kernels.portable.assignment import AssignmentKernels
from gpukmeans.kernels.portable.hartigan import HartiganKernels
from gpukmeans.kernels.registry import get_tuned_class

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return choose_backend(None, ProblemSize(1, 1, 20, "f"), "cuda", "tuned", None)


def make_clumped_case(n_rows, k):
    """Centers in clumps of very different sizes, so that rows have from one to dozens of candidates."""
    rng = np.random.default_rng(0)
    clumps = rng.standard_normal((k, 12))[rng.integers(k, size=k) ** 3 // k**2]
    centers = (clumps + 1e-5 * rng.standard_normal((k, 12))).astype("f4")
    return (centers[rng.integers(k, size=n_rows)] + 0.1 * rng.standard_normal((n_rows, 12))).astype(
        "f4"
    ), centers


@pytest.mark.parametrize("capability", [8, 9])
def test_every_tiling_gives_the_reference_labels(monkeypatch, gpu, capability):
    from gpukmeans.kernels.cuda import filtering, quantizer, tuning

    monkeypatch.setattr(tuning, "_get_card", lambda index: ("card", capability))
    X, centers = make_clumped_case(20, 300)
    rows, points = gpu.store(X), gpu.store(centers)
    transform = quantizer.Quantizer(gpu, rows, points)
    for tiling in tuning.list_tilings(0, transform.depth, len(centers)):
        shared, labels = filtering.Filter(gpu, transform, len(X), points, tiling), gpu.zeros(len(X), np.int32)
        shared.bind_rows(transform.pack(rows))(rows, points, labels)
        assert_array_equal(to_numpy(labels), naive.assign(X, centers)[0])
        assert to_numpy(shared.state)[-2:].all()  # both lists were used


def test_the_fastest_tiling_is_timed_once_and_saved(monkeypatch, gpu, tmp_path):
    from gpukmeans.kernels.cuda import quantizer, tuning

    rows = gpu.store(np.random.default_rng(0).standard_normal((65, 12)))
    transform, tilings = quantizer.Quantizer(gpu, rows, rows), tuning.list_tilings(0, 16, 65)
    times = iter(np.repeat([3, 1, 2, 4, 5, 6][: len(tilings)], tuning.REPEAT_COUNT))
    monkeypatch.setattr(tuning, "get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(tuning, "_time_pass", lambda run_pass: next(times))

    def choose_in_new_process():
        monkeypatch.setattr(tuning, "_tuned", {})
        return tuning.choose_tiling(gpu, transform, rows, rows)

    assert choose_in_new_process() == tilings[0]  # the job is too small to tune
    monkeypatch.setattr(tuning, "MIN_TUNED_WORK", 0)
    assert choose_in_new_process() == tilings[1]
    assert choose_in_new_process() == tilings[1]  # with no times left to take
    (path,) = tmp_path.iterdir()
    path.write_bytes(b"\xff[")
    monkeypatch.setattr(tuning, "MIN_TUNED_WORK", np.inf)
    assert choose_in_new_process() == tilings[0]


@pytest.mark.parametrize("raises", [False, True])
def test_a_tiling_that_fails_or_disagrees_is_not_chosen(monkeypatch, gpu, tmp_path, raises):
    from gpukmeans.kernels.cuda import filtering, quantizer, tuning

    rows = gpu.store(np.random.default_rng(0).standard_normal((65, 12)))
    default, times = tuning.list_tilings(0, 16, 65)[0], itertools.count(100, -1)  # the last is the fastest

    def assign_wrongly(*arrays):
        if raises:
            raise RuntimeError("too many resources requested for launch")

    def bind_rows(self, packed, original=filtering.Filter.bind_rows):
        return original(self, packed) if self.tiling == default else assign_wrongly

    monkeypatch.setattr(filtering.Filter, "bind_rows", bind_rows)
    monkeypatch.setattr(tuning, "get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(tuning, "_time_pass", lambda run_pass: next(times))
    monkeypatch.setattr(tuning, "_tuned", {})
    monkeypatch.setattr(tuning, "MIN_TUNED_WORK", 0)
    assert tuning.choose_tiling(gpu, quantizer.Quantizer(gpu, rows, rows), rows, rows) == default


@pytest.mark.parametrize(("offset", "dtype"), [(0, "f4"), (1e9, "f8")])
def test_partial_passes_skip_pairs_and_stay_exact(gpu, offset, dtype):
    rng, search = np.random.default_rng(0), get_tuned_class("cuda", AssignmentKernels)(gpu)
    search.min_bounded_centers = search.min_bounded_work = 0
    X, centers = ((rng.standard_normal((count, 9)) + offset).astype(dtype) for count in (128, 384))
    rows = gpu.store(X)

    def count_evaluated_pairs(centers):
        before = search.filter and int(search.filter.evaluated_count[0]) or 0
        labels = search.assign(rows, gpu.store(centers), cache_bytes_per_row=100)
        assert_array_equal(to_numpy(labels), naive.assign(X, centers)[0])
        return int(search.filter.evaluated_count[0]) - before

    full_count = count_evaluated_pairs(centers)
    assert full_count == 128 * 384
    centers[:20] = X[:20] + 0.3  # some take rows from unmoved centers
    centers[20:40] += 0.5 * rng.standard_normal((20, 9))  # some lose rows
    centers[40] = centers[300]  # one ties with an unmoved center
    centers[41] *= 1e6  # and one is clipped
    assert count_evaluated_pairs(centers) < 0.7 * full_count
    for _ in range(2):  # the skipped centers drift too
        centers = centers + (0.01 * rng.standard_normal(centers.shape)).astype(dtype)
        centers[50:60] = X[rng.integers(128, size=10)]
        assert count_evaluated_pairs(centers) < 0.8 * full_count


@pytest.mark.parametrize(
    ("metric", "n_features", "start"),
    [("euclidean", 2, [0, 1, 2, 3]), ("euclidean", 9, [0, 0, 1, 1]), ("cosine", 3, [0, 0, 2, 3])],
)
def test_queued_iterations_end_as_on_the_cpu(monkeypatch, metric, n_features, start):
    monkeypatch.setattr("gpukmeans.core.lloyd.MAX_QUEUED_SECONDS", np.inf)
    X = blobs(60, n_features, 3, spread=2, random_state=1)[0].astype("f4")
    X[-1] = 0
    options = {"n_clusters": 4, "init": X[start], "metric": metric, "tol": 1e-2}
    on_gpu, on_cpu = KMeans(device="cuda", **options), KMeans(device="cpu", kernels="portable", **options)
    for actual, expected in zip(on_gpu.iter_fit(X), on_cpu.iter_fit(X), strict=True):
        assert_array_equal(actual.centers, expected.centers)
        assert_array_equal(actual.sizes, expected.sizes)
        assert_allclose(actual.inertia, expected.inertia, rtol=1e-9)
    assert on_gpu.n_iter_ > 2
    assert_array_equal(on_gpu.labels_, on_cpu.labels_)


@pytest.mark.parametrize(("n_features", "k"), [(2, 5), (260, 66)])
def test_refinement_sweeps_have_the_portable_bits(gpu, n_features, k):
    rng = np.random.default_rng(0)
    X, weights = rng.integers(-3, 4, (100, n_features)).astype("f4"), rng.integers(1, 1000, 100)
    scale = 16000 / np.linalg.norm(X, axis=1).max() / 1.2

    def search(kernels):
        kernels.initialize(kernels.backend.store(X), np.zeros(n_features), scale, weights, k + 8)
        first = run_local_search(kernels, np.rint(X[:k].astype("f8") * scale), 4)
        return first, breathe(kernels, first, 12 * (k < 10), np.random.RandomState(0), should_restart=False)

    results = search(get_tuned_class("cuda", HartiganKernels)(gpu)), search(HartiganKernels(gpu.on_host()))
    for actual, expected in zip(*results, strict=True):
        assert actual.costs == expected.costs
        assert_array_equal(actual.centers, expected.centers)
        assert_array_equal(actual.clusters, expected.clusters)


def test_a_batch_of_wide_problems_at_different_scales_ends_as_on_the_cpu():
    X = np.random.default_rng(0).integers(3, size=(3, 40, 10)) * np.array([1, 1e-3, 1], "f4")[:, None, None]
    on_gpu, on_cpu = (
        kmeans_batched(X, 5, X[:, :5], max_iter=3, device=device, kernels=kernels)
        for device, kernels in [("cuda", "tuned"), ("cpu", "portable")]
    )
    assert_array_equal(on_gpu.centers, on_cpu.centers)
    assert_array_equal(on_gpu.labels, on_cpu.labels)
