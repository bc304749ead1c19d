"""Mixtures whose parameters stay on the device: their results, and the cost of an iteration on the host."""

from functools import partial

import cupy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans import GaussianMixture, SoftKMeans
from gpukmeans.core import moments
from gpukmeans.datasets import blobs

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Best performing initialization")]

X = blobs(60, 3, 2, spread=5, random_state=0)[0].astype("f4")


@pytest.fixture
def device_parameters(monkeypatch):
    monkeypatch.setattr(moments, "MIN_DEVICE_MOMENTS", 1)


def make_model(kind, means=X[:2], **options):
    options = {"tol": 0, "max_iter": 3} | options
    if kind == "soft":
        return SoftKMeans(2, init=means, beta=0.01, **options)
    precisions = {"full": [np.eye(3)] * 2, "tied": np.eye(3), "diag": np.ones((2, 3)), "spherical": [1, 1]}
    start = {"weights_init": [0.5, 0.5], "means_init": means, "precisions_init": precisions[kind]}
    return GaussianMixture(2, covariance_type=kind, **start, **options)


def get_centers(model):
    return model.means_ if isinstance(model, GaussianMixture) else model.cluster_centers_


def count_iteration_traffic(kind):
    model, rows = make_model(kind), cupy.asarray(X)
    steps = model._iterate_fit(
        rows, model._prepare_training_input(rows, None)
    )  # iter_fit would add its copies
    next(steps)
    cupy.counts.clear()
    next(steps)
    return cupy.counts.copy()


@pytest.mark.parametrize(("kind", "launches", "calls"), [("soft", 6, 36), ("diag", 6, 53), ("full", 7, 59)])
def test_an_iteration_on_the_device_waits_once(device_parameters, kind, launches, calls):
    counts = count_iteration_traffic(kind)
    assert (counts["waits"], counts["launches"]) == (1, launches)
    assert counts["calls"] <= calls


@pytest.mark.parametrize(("kind", "launches"), [("soft", 6), ("tied", 7), ("full", 6)])
def test_an_iteration_with_few_parameters_waits_once(kind, launches):
    counts = count_iteration_traffic(kind)
    assert (counts["waits"], counts["launches"]) == (1, launches)
    assert counts["calls"] <= 8


@pytest.mark.parametrize("kind", ["soft", "full", "diag", "spherical"])
@pytest.mark.parametrize(
    ("rows", "means"),
    [(X, X[:2]), (X, X[:2] + 1e4), (X.astype("f8"), [X[0], X[0] + 1e4]), (X[:, [0, 1, 1]] * 100, X[:2])],
    ids=["plain", "second-pass", "empty-component", "float64-fallback"],
)
def test_device_parameters_match_the_cpu(device_parameters, kind, rows, means):
    create_model = partial(make_model, kind, np.array(means), kernels="portable")
    actual, expected = create_model().fit(cupy.asarray(rows)), create_model(device="cpu").fit(rows)
    assert_allclose(get_centers(actual).get(), get_centers(expected), 1e-5)
    assert actual.history_ == [pytest.approx(entry, 1e-5) for entry in expected.history_]
    if kind != "soft":
        assert actual.precisions_.dtype == expected.precisions_.dtype
        assert_allclose(actual.covariances_.get(), expected.covariances_, 1e-5)


@pytest.mark.parametrize("kind", ["soft", "full"])
def test_a_checkpoint_of_device_parameters_resumes_to_the_same_bits(device_parameters, kind, tmp_path):
    rows, create_model = cupy.asarray(X), partial(make_model, kind, kernels="portable")
    next(create_model(checkpoint=tmp_path / "fit").iter_fit(rows))
    actual, expected = create_model(checkpoint=tmp_path / "fit").fit(rows), create_model().fit(rows)
    assert_array_equal(get_centers(actual).get(), get_centers(expected).get())


def test_a_singular_covariance_on_the_device_raises(device_parameters):
    with pytest.raises(ValueError, match="Increase reg_covar"):
        make_model("full", reg_covar=0).fit(cupy.asarray(X * [1, 1, 0]))


def test_all_work_goes_to_the_device_and_stream_of_the_rows(device_parameters):
    with cupy.cuda.Device(1), cupy.cuda.Stream() as stream:
        rows = cupy.asarray(X)
        cupy.streams.clear()
        with cupy.cuda.Device(0):
            list(make_model("full", max_iter=1).iter_fit(rows))
    assert cupy.streams == {(1, stream.ptr)}
