"""Every public function gives the CPU's answer on a GPU, from CuPy rows and from host rows."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import gpukmeans
from gpukmeans import GaussianMixture, KMeans, MiniBatchKMeans, SoftKMeans
from gpukmeans.arrays import to_numpy
from gpukmeans.datasets import blobs

pytestmark = pytest.mark.gpu

X, GROUPS = blobs(240, 10, 3, spread=3, random_state=0)
WEIGHTS = np.random.default_rng(0).choice([0, 0.5, 2], len(X))


def fitted(model, *methods):
    def use(rows, **options):
        fit = model(**options).fit(rows, sample_weight=WEIGHTS)
        assert fit.backend_.startswith(options["device"])
        copy = pickle.loads(pickle.dumps(fit))
        return [fit.score(rows), copy.predict(rows), *(getattr(fit, name)(rows) for name in methods)]

    return use


def kmeans(**parameters):
    return lambda **options: KMeans(3, **parameters, **options)


def in_parts(rows, **options):
    return [MiniBatchKMeans(3, **options).partial_fit(rows[:100]).partial_fit(rows[100:]).cluster_centers_]


def neighbours(rows, random_state, **options):
    return KMeans.from_centers(X[:9], **options).nearest_centers(rows, 3)


USES = {
    "refined": fitted(kmeans(), "transform", "distances"),
    "restarts": fitted(kmeans(init="random", n_init=2)),
    "sampled": fitted(kmeans(max_samples=100)),
    "cosine": fitted(kmeans(metric="cosine"), "transform"),
    "manhattan": fitted(kmeans(metric="manhattan"), "transform"),
    "mini-batch": fitted(lambda **options: MiniBatchKMeans(3, batch_size=100, max_iter=2, **options)),
    "soft": fitted(lambda **options: SoftKMeans(3, max_iter=3, **options), "predict_proba"),
    "gaussian": fitted(lambda **options: GaussianMixture(3, **options), "predict_proba", "score_samples"),
    "partial_fit": in_parts,
    "nearest_centers": neighbours,
    "one column": lambda rows, **options: [KMeans(3, **options).fit(rows[:, :1]).cluster_centers_],
    "batched": lambda rows, **options: gpukmeans.kmeans_batched(rows.reshape(4, 60, 10), 3, **options),
    "silhouette": lambda rows, **options: [gpukmeans.silhouette_score(rows, GROUPS, **options)],
    "choose_k": lambda rows, **options: [*gpukmeans.choose_k(rows, [2, 3], **options).silhouette],
}


@pytest.fixture(params=["portable", "tuned"], ids=lambda kernels: f"cupy-{kernels}")
def on_gpu(request):
    return {"device": "cuda", "kernels": request.param, "random_state": 0}


def assert_as_on_the_cpu(use, rows, host_rows, on_gpu):
    found, expected = use(rows, **on_gpu), use(host_rows, device="cpu", kernels="portable", random_state=0)
    for ours, theirs in zip(found, expected, strict=True):
        if np.ndim(theirs):
            assert type(ours) is (np.ndarray if scipy.sparse.issparse(rows) else type(rows))
        assert_allclose(to_numpy(ours), theirs, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("home", ["device", "host"])
def test_dense_rows(on_gpu, name, home):
    import cupy

    assert_as_on_the_cpu(USES[name], cupy.asarray(X) if home == "device" else X, X, on_gpu)


@pytest.mark.parametrize("name", ["refined", "cosine", "mini-batch"])
def test_sparse_rows(on_gpu, name):
    rows = scipy.sparse.csr_array(np.maximum(X, 0))
    assert_as_on_the_cpu(USES[name], rows, rows, on_gpu)


def test_a_checkpoint_from_the_gpu_and_a_saved_model(on_gpu, tmp_path):
    import cupy

    rows, options = cupy.asarray(X), {**on_gpu, "init": X[:5], "checkpoint": tmp_path / "checkpoint"}
    steps = KMeans(5, **options).iter_fit(rows)
    next(steps), next(steps)
    KMeans(5, **options).fit(rows).save(tmp_path / "model")
    expected = KMeans(5, init=X[:5], device="cpu", kernels="portable").fit(X)
    assert_allclose(gpukmeans.load(tmp_path / "model").cluster_centers_, expected.cluster_centers_, rtol=0)
