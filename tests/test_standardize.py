import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans.standardize import Standardization

X = np.random.default_rng(0).normal([5, -1e6], [2, 30], (50, 2))
Z = (X - X.mean(axis=0)) / X.std(axis=0, ddof=1)


def test_matches_the_sample_standard_deviation(backend):
    rows = backend.asarray(X)
    standardization = Standardization.from_array(rows)
    assert_allclose(backend.numpy(standardization.apply(rows)), Z, atol=1e-10)
    assert_allclose(backend.numpy(standardization.invert(backend.asarray(Z))), X)
    assert_array_equal(backend.numpy(rows), X)


@pytest.mark.parametrize("factor", [1e-200, 1e200])
def test_extreme_scales(factor):
    assert_allclose(Standardization.from_array(X * factor).apply(X * factor), Z, atol=1e-10)


@pytest.mark.parametrize("row_count", [1, 3, 1000])
def test_a_constant_column_becomes_zero(row_count):
    rows = np.full((row_count, 1), 0.1)
    standardization = Standardization.from_array(rows)
    assert not standardization.apply(rows).any()
    assert standardization.invert(np.zeros((1, 1))) == 0.1


@pytest.mark.parametrize(("input_dtype", "output_dtype"), [("f2", "f4"), ("f4", "f4"), ("u1", "f8")])
def test_output_dtypes(input_dtype, output_dtype):
    rows = np.array([[0], [100], [200]], input_dtype)
    scaled = Standardization.from_array(rows).apply(rows)
    assert_allclose(scaled, np.array([[-1], [0], [1]], output_dtype), rtol=1e-15, strict=True)


def test_blocks_give_the_same_statistics_as_one_array():
    rows = np.column_stack([X, np.full(50, 0.1)])
    standardization = Standardization.from_blocks(iter(np.split(rows, [0, 1, 20, 20, 43])))
    assert_allclose(standardization.apply(rows)[:, :2], Z, atol=1e-10)
    assert (standardization.mean[2], standardization.scale[2]) == (0.1, 1)


def test_dask_stays_lazy():
    da = pytest.importorskip("dask.array")
    rows = da.from_array(X, chunks=(7, 2))
    unknown_length = rows[rows[:, 0] < 1e9]
    scaled = Standardization.from_array(unknown_length).apply(rows)
    assert isinstance(scaled, da.Array)
    assert_allclose(scaled.compute(), Z, atol=1e-10)


def test_errors_describe_the_invalid_input():
    with pytest.raises(ValueError, match="column 1"):
        Standardization.from_array(np.array([[1, 2], [3, np.nan]]))
    with pytest.raises(ValueError, match="no values"):
        Standardization.from_array(X[:0])
    with pytest.raises(ValueError, match="has 2 columns, but X has 1"):
        Standardization.from_array(X).apply(X[:, :1])
