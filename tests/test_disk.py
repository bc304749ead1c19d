"""Memory maps, Zarr and HDF5 arrays are read a block at a time, and give the in-memory result."""

import tracemalloc

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scale_cases import MODELS, START, WEIGHTS, K, X, assert_same_fit
from sklearn.base import clone

from gpukmeans import GaussianMixture, KMeans, MiniBatchKMeans, SoftKMeans, datasets, kmeans_plusplus
from gpukmeans.core import seeding
from gpukmeans.data import streamed
from gpukmeans.estimators import inputs
from gpukmeans.kernels.backend import Backend
from gpukmeans.standardize import Standardization

pytestmark = pytest.mark.filterwarnings("ignore:Best performing initialization")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(inputs, "MAX_LOADED_BYTES", 0)
    monkeypatch.setattr(streamed, "MAX_BLOCK_ROWS", 700)


@pytest.fixture(params=["npy", "zarr", "hdf5"])
def on_disk(request, tmp_path):
    def write(rows):
        if request.param == "npy":
            np.save(tmp_path / "rows.npy", rows)
            return np.load(tmp_path / "rows.npy", mmap_mode="r")
        if request.param == "zarr":
            return pytest.importorskip("zarr").create_array(
                tmp_path / "rows.zarr", data=rows, chunks=(450, 3)
            )
        file = pytest.importorskip("h5py").File(tmp_path / "rows.h5", "w")
        request.addfinalizer(file.close)
        return file.create_dataset("rows", data=rows)

    return write


class CountingArray:
    """The minimal interface of an array on disk. It counts the rows that are read."""

    ndim = 2

    def __init__(self, rows, chunks=None):
        self.rows, self.shape, self.dtype, self.chunks, self.read_count = (
            rows,
            rows.shape,
            rows.dtype,
            chunks,
            0,
        )

    def __getitem__(self, key):
        self.read_count += len(rows := self.rows[key].copy())
        return rows


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_the_same_start_gives_the_in_memory_fit(on_disk, name, weights):
    stored, expected = on_disk(X), MODELS[name](max_iter=8).fit(X, sample_weight=weights)
    model = MODELS[name](max_iter=8).fit(stored, sample_weight=weights)
    assert_same_fit(model, expected)
    assert_array_equal(model.predict(stored), model.predict(X), strict=True)
    assert_allclose(model.score(stored, sample_weight=weights), model.score(X, sample_weight=weights), 1e-5)


@pytest.mark.parametrize("dtype", ["float16", ">f8", "uint8", "int32"])
def test_stored_types(on_disk, dtype, kernels):
    rows = (np.abs(X) * 5).astype(dtype)
    stored = on_disk(rows)
    model = KMeans(K, init=rows[:K], kernels=kernels).fit(stored)
    assert_same_fit(model, KMeans(K, init=rows[:K]).fit(rows))
    assert model.inertia_ == -model.score(stored)
    assert_array_equal(model.transform(stored), model.transform(rows), strict=True)


def test_an_empty_cluster_is_relocated_as_in_memory(on_disk):
    start = np.concatenate([START[:-2], START[:2] + 1e3])
    assert_same_fit(KMeans(K, init=start).fit(on_disk(X)), KMeans(K, init=start).fit(X))


def test_a_bad_value_is_named_by_its_row_in_the_file(on_disk):
    rows = X.copy()
    rows[2345, 1] = np.nan
    stored = on_disk(rows)
    for call in (KMeans(K).fit, KMeans.from_centers(START).predict):
        with pytest.raises(ValueError, match="NaN at row 2345, column 1"):
            call(stored)


def test_a_standardized_model_predicts_from_disk(on_disk):
    model = KMeans.from_centers(START / 5)
    model.standardization_ = Standardization.from_array(X)
    assert_array_equal(model.predict(on_disk(X)), model.predict(X))


@pytest.mark.parametrize("chunks", [None, (128, 5), (2900, 5), ((1, 0, 1999, 1000), (5,))])
def test_seeding_takes_five_passes_whatever_the_chunks_and_k(chunks):
    seeded, given = CountingArray(X, chunks), CountingArray(X, chunks)
    model = KMeans(100, max_iter=1, refine=False, random_state=0).fit(seeded)
    KMeans(100, init=X[:100], max_iter=1).fit(given)
    assert seeded.read_count - given.read_count == 5 * len(X)
    other = KMeans(100, max_iter=1, refine=False, random_state=0).fit(CountingArray(X, (333, 5)))
    assert_array_equal(model.cluster_centers_, other.cluster_centers_)


def test_a_fit_reads_the_rows_three_times_besides_its_iterations():
    model = KMeans(K, init=START, max_iter=4).fit(stored := CountingArray(X))
    assert stored.read_count == (model.n_iter_ + 3) * len(X)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_total_inertia_is_that_of_one_cluster(metric):
    rows = X * (np.arange(len(X)) % 9 > 0)[:, None]
    model = KMeans(K, init=START, metric=metric, max_iter=1).fit(CountingArray(rows), sample_weight=WEIGHTS)
    assert_allclose(model.total_inertia_, KMeans(1, metric=metric).fit(rows, None, WEIGHTS).inertia_, 1e-6)


@pytest.mark.parametrize(
    ("options", "mapped"),
    [({}, True), ({"dtype": ">f4"}, True), ({"chunks": (500, 5)}, False), ({"compression": "gzip"}, False)],
)
def test_plain_hdf5_is_mapped_even_after_it_was_renamed(tmp_path, monkeypatch, options, mapped):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "rows.h5", "w", userblock_size=512) as file:
        file.create_dataset("rows", data=X, **options)
        file.create_dataset("unwritten", X.shape, X.dtype, fillvalue=1)
    with h5py.File(tmp_path / "rows.h5") as file:
        (tmp_path / "rows.h5").rename(tmp_path / "moved.h5")
        assert KMeans(1).fit(file["unwritten"]).cluster_centers_.tolist() == [[1] * 5]
        if mapped:
            monkeypatch.delattr(h5py.Dataset, "__getitem__")
        assert_same_fit(MODELS["hard"]().fit(file["rows"]), MODELS["hard"]().fit(X))


def test_predict_reads_each_row_once():
    KMeans.from_centers(START).predict(stored := CountingArray(X))
    assert stored.read_count == len(X)


def test_seeds_are_better_than_k_means_plus_plus():
    rows, _ = datasets.blobs(5000, 8, 40, random_state=1)

    def compute_mean_cost(data):
        fits = (KMeans(40, max_iter=1, refine=False, random_state=seed).fit(data) for seed in range(8))
        return np.mean([model.history_[0]["inertia"] for model in fits])

    assert compute_mean_cost(CountingArray(rows)) < 0.9 * compute_mean_cost(rows)


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_seeding_never_picks_a_row_of_zero_weight(init):
    rows = X + 1e4 * (WEIGHTS == 0)[:, None]
    model = KMeans(K, init=init, max_iter=1, n_init=1, random_state=0).fit(
        CountingArray(rows), sample_weight=WEIGHTS
    )
    assert np.abs(model.cluster_centers_).max() < 1e3
    assert_array_equal(model.labels_, naive.assign(rows, model.cluster_centers_)[0])


def test_seeding_finds_rare_rows_among_repeats():
    rows = np.zeros((3000, 2))
    rows[::300, 0] = 10.0 ** np.arange(10)
    assert KMeans(11, random_state=0).fit(CountingArray(rows)).inertia_ == 0
    with pytest.warns(UserWarning, match=r"distinct clusters \(11\)"):
        assert KMeans(12, random_state=0).fit(CountingArray(rows)).inertia_ == 0


@pytest.mark.parametrize(
    "model",
    [
        KMeans(K),
        KMeans(K, metric="cosine"),
        SoftKMeans(K),
        GaussianMixture(K, covariance_type="diag", init_params="k-means++"),
    ],
    ids=MODELS,
)
def test_rows_are_not_kept(model, kernels, monkeypatch):
    monkeypatch.setattr(seeding, "MIN_CANDIDATES", 16)  # their memory does not depend on the row count
    rows = np.random.default_rng(0).random((30_000, 256), np.float32)
    model = clone(model).set_params(max_iter=2, kernels=kernels, random_state=0)
    model.fit(CountingArray(rows[:2000]))  # compiles
    tracemalloc.start()
    try:
        model.fit(CountingArray(rows))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < rows.nbytes / 2


def test_a_small_array_on_disk_is_fitted_as_in_memory(on_disk, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_LOADED_BYTES", X.nbytes)
    assert_same_fit(KMeans(K, random_state=0).fit(on_disk(X)), KMeans(K, random_state=0).fit(X))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_rows_that_exceed_device_memory_are_seeded_as_in_memory(metric, monkeypatch):
    model = KMeans(K, metric=metric, refine=False, random_state=0)
    expected = KMeans(**model.get_params()).fit(X, sample_weight=WEIGHTS)
    monkeypatch.setattr(Backend, "can_hold", lambda self, X: False)
    assert model._prepare_training_input(X, None).source.in_memory_block is None
    assert_same_fit(model.fit(X, sample_weight=WEIGHTS), expected)


@pytest.mark.parametrize(
    ("name", "fit_centers"),
    [
        ("manhattan", lambda X: KMeans(K, metric="manhattan", random_state=0).fit(X).cluster_centers_),
        ("refine", lambda X: KMeans(K, refine=True, random_state=0).fit(X).cluster_centers_),
        ("MiniBatchKMeans", lambda X: MiniBatchKMeans(K, random_state=0).fit(X).cluster_centers_),
        ("kmeans_plusplus", lambda X: kmeans_plusplus(X, K, random_state=0)[0]),
    ],
)
def test_in_memory_features_accept_only_memory_maps(name, fit_centers, tmp_path):
    np.save(tmp_path / "rows.npy", X)
    assert_array_equal(fit_centers(np.load(tmp_path / "rows.npy", mmap_mode="r")), fit_centers(X))
    with pytest.raises(ValueError, match=f"{name}.* needs all rows in memory"):
        fit_centers(stored := CountingArray(X))
    assert stored.read_count == 0


@pytest.mark.parametrize(
    ("rows", "message"), [(X[:, 0], "2D array"), (X[:0], "at least one row"), (X.astype("S4"), "not numbers")]
)
def test_invalid_arrays_are_rejected(rows, message):
    stored = CountingArray(rows)
    stored.ndim = rows.ndim
    with pytest.raises(ValueError, match=message):
        KMeans(K).fit(stored)
