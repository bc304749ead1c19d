"""Every container, type and layout gives the plain array's result, and bad input gets a clear error."""

import naive
import numpy as np
import pandas as pd
import pytest
from checks import assert_matches_reference, fit
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans import KMeans
from gpukmeans.datasets import blobs

X, _ = blobs(200, 3, 4, spread=3, random_state=0)
START = X[:4]


def assert_same_fit(rows, plain, kernels):
    model, expected = (KMeans(4, init=START, kernels=kernels).fit(given) for given in (rows, plain))
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_, strict=True)
    assert_array_equal(model.predict(rows), expected.labels_, strict=True)
    assert_array_equal(model.transform(rows), expected.transform(plain), strict=True)
    assert model.inertia_ == expected.inertia_
    assert type(model.labels_) is type(model.cluster_centers_) is np.ndarray


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i2", "u2", "i4", "i8", "u8", "bool"])
def test_number_types(backend, dtype):
    rng, kind = np.random.default_rng(0), np.dtype(dtype).kind
    if kind in "iu":
        rows = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (200, 5), dtype, endpoint=True)
    else:
        rows = rng.random((200, 9)) < 0.4 if kind == "b" else X.astype(dtype)
    # After one update the rows' ties could depend on a center's last bit.
    assert_matches_reference(backend, rows, rows[:4], max_iter=1 if kind == "b" else 300)


def test_integer_starting_centers_are_not_truncated(backend):
    model = fit(backend, [[0.25], [0.5], [10.5]], np.array([[0], [10]]))
    assert backend.numpy(model.cluster_centers_).tolist() == [[0.375], [10.5]]


def as_readonly(rows):
    rows.flags.writeable = False
    return rows


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda rows: np.repeat(np.repeat(rows, 2, axis=0), 3, axis=1)[::2, ::3],
    "reversed": lambda rows: rows[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": lambda rows: as_readonly(rows.copy()),
    "byte-swapped": lambda rows: rows.astype(rows.dtype.newbyteorder()),
    "unaligned": lambda rows: np.frombuffer(b"\0" + rows.tobytes(), rows.dtype, offset=1).reshape(rows.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_layouts(kernels, layout, dtype):
    rows = LAYOUTS[layout](X.astype(dtype))
    assert_same_fit(rows, X.astype(dtype), kernels)
    assert_array_equal(rows, X.astype(dtype))


def test_memory_mapped(kernels, tmp_path):
    np.save(tmp_path / "rows.npy", X)
    assert_same_fit(np.load(tmp_path / "rows.npy", mmap_mode="r"), X, kernels)


def test_lists_and_object_arrays(kernels):
    for rows in [X.tolist(), tuple(map(tuple, X)), X.astype(object)]:
        assert_same_fit(rows, X, kernels)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames(kernels, library):
    frame = pytest.importorskip(library).DataFrame
    mixed = {"a": X[:, 0], "b": X[:, 1].astype(int), "c": X[:, 2] > 0}
    assert_same_fit(frame(mixed), np.column_stack(list(mixed.values())), kernels)
    assert_same_fit(frame(dict(zip("abc", X.T.astype("f4"), strict=True))), X.astype("f4"), kernels)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32"])
def test_torch(kernels, dtype):
    torch = pytest.importorskip("torch")
    rows = torch.tensor(X).to(getattr(torch, dtype))
    plain = rows.to(torch.float32 if "16" in dtype else rows.dtype).numpy().copy()
    rows.requires_grad_(rows.is_floating_point())
    model = KMeans(4, init=rows[:4], kernels=kernels).fit(rows, sample_weight=torch.ones(200))
    for result in [model.cluster_centers_, model.labels_, model.predict(rows), model.transform(rows)]:
        assert isinstance(result, torch.Tensor)
    expected = naive.lloyd(plain, plain[:4])
    assert_allclose(model.cluster_centers_.numpy(), expected.centers, rtol=1e-6, strict=True)
    assert_array_equal(model.predict(plain), expected.labels)


@pytest.mark.parametrize(("fitted", "queried"), [("f4", "f8"), ("f8", "f4"), ("f4", "i8"), ("f8", "u1")])
def test_predict_on_another_type(backend, fitted, queried):
    model, rows = fit(backend, X.astype(fitted), START), np.abs(X).astype(queried)
    centers = backend.numpy(model.cluster_centers_)
    assert_array_equal(backend.numpy(model.predict(backend.asarray(rows))), naive.assign(rows, centers)[0])
    assert_allclose(model.score(backend.asarray(rows)), -naive.inertia(rows, centers), rtol=1e-10)


def with_value(values, index, value):
    values = values.copy()
    values[index] = value
    return values


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (np.inf, "inf"), (-np.inf, "inf")])
@pytest.mark.parametrize("method", ["fit", "predict", "transform", "score"])
def test_the_first_row_that_is_not_finite_is_named(backend, value, name, method):
    model = fit(backend, X, START, max_iter=1)
    with pytest.raises(ValueError, match=name) as caught:
        getattr(model, method)(backend.asarray(with_value(X, ([137, 190], [2, 0]), value)))
    assert caught.match(r"[Rr]ow 137\b")


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (with_value(np.ones(200), [41, 90], -1), r"[Rr]ow 41\b"),
        (with_value(np.ones(200), 41, np.nan), r"[Rr]ow 41\b"),
        (np.zeros(200), "zero"),
        (np.ones(199), "sample_weight"),
        (np.ones((200, 2)), "(?i)weight"),
    ],
)
def test_bad_weights(backend, weights, message):
    with pytest.raises(ValueError, match=message):
        fit(backend, X, START, weights)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (X[:0], "0 sample|no rows"),
        (X[:, :0], "0 feature|no columns"),
        (X[:3], "n_clusters=4"),
        (X[:, 0], "2-?D"),
        (X[None], "dim|2-?D"),
        (X.astype(complex), "(?i)complex"),
        ([["1", "a"]] * 5, "string"),
    ],
)
def test_bad_rows(kernels, rows, message):
    with pytest.raises(ValueError, match=message):
        KMeans(4, kernels=kernels).fit(rows)


@pytest.mark.parametrize("method", ["predict", "transform", "score"])
def test_wrong_feature_count(backend, method):
    with pytest.raises(ValueError, match="2 features.*3 features"):
        getattr(fit(backend, X, START, max_iter=1), method)(backend.asarray(X[:, :2]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("n_clusters", value) for value in (0, 2.5, "3")],
        *[("init", value) for value in ("best", X[:3], X[:4, :2], with_value(START, 1, np.nan))],
        *[("tol", value) for value in (-1, np.nan)],
        ("n_init", 0),
        ("max_iter", 0),
        ("device", "tpu"),
        ("kernels", "fast"),
        ("n_jobs", 0),
    ],
)
def test_bad_parameters_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        KMeans(**{"n_clusters": 4, name: value}).fit(X)


def test_a_column_of_dates_is_rejected():
    frame = pd.DataFrame({"size": [1.0, 2, 3], "day": pd.date_range("2020", periods=3)})
    with pytest.raises(ValueError, match="column of dates"):
        KMeans(2).fit(frame)
