import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score

import gpukmeans
from gpukmeans import GaussianMixture, KMeans, MiniBatchKMeans, SoftKMeans, load
from gpukmeans.datasets import blobs
from gpukmeans.estimators.storage import MODELS
from gpukmeans.standardize import Standardization

TESTS = Path(__file__).parent
X, _ = blobs(90, 2, 3, random_state=0, dtype="f4")
VARIANTS = [
    *(KMeans(3, metric=metric) for metric in ("euclidean", "cosine", "manhattan")),
    KMeans(3, max_samples=50),
    MiniBatchKMeans(3),
    MiniBatchKMeans(3, compute_labels=False),
    SoftKMeans(3),
    *(
        GaussianMixture(3, covariance_type=covariance_type)
        for covariance_type in ("full", "tied", "diag", "spherical")
    ),
]


@pytest.fixture
def path(tmp_path):
    """A saved KMeans."""
    KMeans(3, random_state=0).fit(X).save(tmp_path / "model")
    return tmp_path / "model"


def save_and_load(model, path):
    model.save(path)
    return load(path)


def rewrite_archive(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | members
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)


def get_state(model):
    """Its attributes, in a form that compares by value."""
    return {
        name: value.get_state() if isinstance(value, np.random.RandomState) else value
        for name, value in vars(model).items()
    }


@pytest.mark.parametrize("model", VARIANTS, ids=repr)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_round_trip_keeps_every_attribute(model, dtype, path):
    frame = pd.DataFrame(X.astype(dtype), columns=["größe", "重さ"])
    model = clone(model).set_params(random_state=0).fit(frame)
    loaded = save_and_load(model, path)
    assert type(loaded) is type(model)
    assert_equal(get_state(loaded), get_state(model))
    for method in ["predict", "predict_proba", "transform", "score", "score_samples"]:
        if hasattr(model, method):
            assert_array_equal(getattr(loaded, method)(frame), getattr(model, method)(frame), strict=True)
    with pytest.raises(ValueError, match="feature names"):
        loaded.predict(frame[["重さ", "größe"]])


def test_every_public_model_can_be_named_in_a_file():
    public = {name for name in gpukmeans.__all__ if hasattr(getattr(gpukmeans, name), "fit")}
    assert public == set(MODELS) == {type(model).__name__ for model in VARIANTS}


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_model_of_sparse_rows(metric, path):
    rows = sparse.random_array((80, 30), density=0.2, format="csr", random_state=0)
    model = KMeans(3, metric=metric, random_state=0).fit(rows)
    assert_array_equal(save_and_load(model, path).predict(rows), model.labels_)


def test_a_loaded_model_continues_training(path):
    streamed = MiniBatchKMeans(3, random_state=0).partial_fit(X[:40])
    loaded = save_and_load(streamed, path)
    assert_equal(get_state(loaded.partial_fit(X[40:])), get_state(streamed.partial_fit(X[40:])))
    warm = GaussianMixture(3, warm_start=True, random_state=0).fit(X[:40])
    loaded = save_and_load(warm, path)
    assert_array_equal(loaded.fit(X).covariances_, warm.fit(X).covariances_)


@pytest.mark.parametrize(
    ("name", "model_class"),
    [
        *[(name, KMeans) for name in ("kmeans", "cosine", "manhattan")],
        ("minibatch", MiniBatchKMeans),
        ("soft", SoftKMeans),
        ("gmm", GaussianMixture),
    ],
)
def test_version_1_files_still_load(name, model_class):
    """Each is `gpukmeans fit examples/faithful.csv -k 2 --standardize --seed 0` with that model or metric."""
    model = load(TESTS / "models" / f"{name}-v1.model")
    faithful = pd.read_csv(TESTS.parent / "examples" / "faithful.csv")
    assert type(model) is model_class
    assert list(model.feature_names_in_) == ["eruptions", "waiting"]
    assert_allclose(model.standardization_.scale, faithful.std())
    assert adjusted_rand_score(model.predict(faithful), faithful.eruptions > 3) > 0.9
    if model_class is GaussianMixture:
        assert_allclose(model.score(faithful), model.lower_bound_, atol=model.tol)
    else:
        assert_array_equal(model.predict(faithful), model.labels_)
        assert_allclose(-model.score(faithful), model.inertia_)
    if hasattr(model, "predict_proba"):
        assert_array_equal(model.predict_proba(faithful).argmax(axis=1), model.predict(faithful))


def test_any_library_s_model_loads_as_numpy(backend, path):
    start = backend.asarray(X[:3])
    model = KMeans(3, init=start, **backend.options).fit(backend.asarray(X))
    loaded = save_and_load(model, path)
    assert_array_equal(loaded.init, X[:3])
    assert_array_equal(loaded.cluster_centers_, backend.numpy(model.cluster_centers_), strict=True)
    assert_array_equal(loaded.predict(X), backend.numpy(model.labels_))


def test_the_standardization_is_kept(path):
    model = KMeans.from_centers(X[:3])
    model.standardization_ = Standardization.from_array(X)
    assert_equal(vars(save_and_load(model, path).standardization_), vars(model.standardization_))


@pytest.mark.parametrize("seed", [0, np.random.PCG64(0)])
def test_a_random_state_continues_where_it_was(seed, path):
    model = KMeans(3, random_state=np.random.RandomState(seed)).fit(X)
    assert save_and_load(model, path).random_state.random() == model.random_state.random()


def test_unusual_values_are_kept(path):
    model = KMeans(np.int64(3), random_state=2**32 - 1).fit(X).set_output(transform="pandas")
    model.note_ = {"array": (-np.inf, [np.nan, None]), "big": 2**100}
    loaded = save_and_load(model, path)
    assert_equal(loaded.note_, model.note_)
    assert isinstance(loaded.transform(X), pd.DataFrame)


def test_renaming_a_private_attribute_does_not_change_the_file(path, monkeypatch):
    SoftKMeans(3, random_state=0).fit(X).save(path)
    original = path.read_bytes()
    monkeypatch.setattr(SoftKMeans, "_stored_private_attributes", {"_fit_was_large": "_renamed"})
    model = load(path)
    assert model._renamed is False
    model._undeclared = object()
    model.save(path)
    assert path.read_bytes() == original


def test_process_specific_settings_are_not_saved(path):
    class Subclass(KMeans):
        pass

    model = Subclass(3, init=lambda rows, k, random_state: rows[:k], n_init=1).fit(X)
    model.set_params(device="cuda:1", checkpoint=path.with_name("progress"))
    with pytest.warns(UserWarning, match="init is saved as its default"):
        loaded = save_and_load(model, path)
    assert (type(loaded), loaded.init, loaded.device) == (KMeans, "k-means++", "auto")
    assert loaded.checkpoint is None
    assert_array_equal(loaded.predict(X), model.labels_)


def test_the_file_is_repeatable_and_plain_numpy_reads_it(path):
    before, model = path.read_bytes(), load(path)
    model.save(path)
    assert path.read_bytes() == before
    with np.load(path) as arrays:
        assert_array_equal(arrays["cluster_centers_"], model.cluster_centers_)


def test_a_failed_save_keeps_the_old_file(path):
    before, model = path.read_bytes(), load(path)
    model.extra_ = object()
    with pytest.raises(TypeError, match="Cannot save extra_"):
        model.save(path)
    with pytest.raises(NotFittedError):
        KMeans().save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


def test_a_truncated_or_corrupted_file_is_rejected_or_loads_unchanged(path):
    original, expected, rejected_count = path.read_bytes(), vars(load(path)), 0
    for offset in range(0, len(original), 23):
        path.write_bytes(original[:offset])
        with pytest.raises(ValueError, match="damaged"):
            load(path)
        path.write_bytes(original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :])
        try:
            assert_equal(vars(load(path)), expected)
        except ValueError as error:
            rejected_count += "damaged" in str(error)
    assert rejected_count > len(original) / 23 / 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2, "model": "Future"}, "format 2.*newer gpukmeans"),
        ({"format": "other"}, "not a gpukmeans model"),
        ({"model": "load"}, "no model called 'load'"),
        ({"parameters": {"n_clusters": -1}}, "n_clusters"),
        ({"fitted": {}}, "cluster_centers_"),
    ],
)
def test_an_invalid_document_is_rejected(path, change, message):
    with zipfile.ZipFile(path) as archive:
        document = json.loads(archive.read("model.json"))
    rewrite_archive(path, {"model.json": json.dumps(document | change)})
    with pytest.raises(ValueError, match=message):
        load(path)


@pytest.mark.parametrize(
    ("centers", "message"),
    [
        (np.ones((3, 5)), "rows of 2"),
        (np.full((3, 2), np.nan), "finite"),
        (np.ones((3, 2), object), "pickle"),
    ],
)
def test_wrong_centers_are_rejected(path, centers, message):
    np.save(buffer := io.BytesIO(), centers)
    rewrite_archive(path, {"cluster_centers_.npy": buffer.getvalue()})
    with pytest.raises(ValueError, match=message):
        load(path)


def test_a_mixture_of_mismatched_parts_does_not_predict(path):
    GaussianMixture(3, random_state=0).fit(X).save(path)
    np.save(buffer := io.BytesIO(), np.ones((2, 2, 2)))
    rewrite_archive(path, {"precisions_cholesky_.npy": buffer.getvalue()})
    with pytest.raises(ValueError, match="shapes"):
        load(path).predict(X)


def test_a_compressed_copy_is_rejected(path):
    rewrite_archive(path, {}, zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match="compressed"):
        load(path)


def test_a_missing_file_is_not_reported_as_damaged(tmp_path):
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent")
