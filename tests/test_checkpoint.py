"""An interrupted fit resumes from its checkpoint, and ends with the result of an uninterrupted fit."""

import itertools
import math
import signal
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scale_cases import START, WEIGHTS, K, X
from scipy.sparse import csr_array
from sklearn.base import clone

from gpukmeans import GaussianMixture, KMeans, MiniBatchKMeans, SoftKMeans
from gpukmeans.estimators import checkpoint

MODELS = {
    "hard": KMeans(K, random_state=0),
    "several starts": KMeans(K, init="random", n_init=3, max_iter=4, random_state=0),
    "cosine": KMeans(K, metric="cosine", random_state=0),
    "manhattan": KMeans(K, metric="manhattan", random_state=0),
    "sample": KMeans(K, max_samples=1000, random_state=0),
    "soft": SoftKMeans(K, n_init=2, max_iter=4, random_state=0),
    "gaussian": GaussianMixture(K, init_params="k-means++", n_init=2, tol=0.01, random_state=0),
    "mini-batch": MiniBatchKMeans(K, batch_size=64, reassignment_ratio=0.5, random_state=0),
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "MAX_SAVE_TIME_FRACTION", math.inf)  # after every step
    return tmp_path / "fit.checkpoint"


def get_centers(model):
    return model.means_ if hasattr(model, "means_") else model.cluster_centers_


def stop_after(step_count, model, rows=X):
    assert len(list(itertools.islice(model.iter_fit(rows), step_count))) == step_count


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("completed_count", [1, 5])
def test_a_resumed_fit_ends_the_same_without_repeating_steps(name, completed_count, path):
    expected, model = clone(MODELS[name]), clone(MODELS[name]).set_params(checkpoint=path)
    all_steps = [state.inertia for state in expected.iter_fit(X)]
    stop_after(completed_count, clone(model))
    assert [state.inertia for state in model.iter_fit(X)] == all_steps[completed_count:]
    for resumed in (model, clone(model).fit(X)):  # the second has no iterations left
        assert_array_equal(get_centers(resumed), get_centers(expected), strict=True)
        assert resumed.history_ == expected.history_


def test_a_fit_with_no_seed_resumes_its_own_random_numbers(path):
    model = KMeans(K, init="random", n_init=3, max_samples=1000, checkpoint=path)
    stop_after(2, model)
    saved = path.read_bytes()
    first = model.fit(X).cluster_centers_
    path.write_bytes(saved)
    assert_array_equal(model.fit(X).cluster_centers_, first)


def test_a_killed_process_leaves_a_checkpoint_that_resumes(path, tmp_path):
    np.save(tmp_path / "rows.npy", X)
    script = f"""
import os, signal, numpy, gpukmeans
model = gpukmeans.KMeans({K}, random_state=0, checkpoint={str(path)!r})
for state in model.iter_fit(numpy.load({str(tmp_path / "rows.npy")!r})):
    if state.iteration == 3:
        os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    model = KMeans(K, random_state=0, checkpoint=path)
    assert list(model.iter_fit(X))[0].iteration > 1
    assert_array_equal(model.cluster_centers_, KMeans(K, random_state=0).fit(X).cluster_centers_)


def test_it_resumes_with_other_kernels_and_chunks(path):
    da = pytest.importorskip("dask.array")
    stop_after(2, KMeans(K, init=START, checkpoint=path, kernels="portable"))
    model = KMeans(K, init=START, checkpoint=path, n_jobs=1)
    assert list(model.iter_fit(da.from_array(X, (700, 5))))[0].iteration == 3
    assert_array_equal(model.cluster_centers_, KMeans(K, init=START).fit(X).cluster_centers_)


@pytest.mark.parametrize(
    "change", [{"tol": 0}, {"init": START[::-1]}, {"metric": "cosine"}, {"random_state": 1}, {"max_iter": 9}]
)
def test_other_settings_are_rejected(change, path):
    model = KMeans(K, init=START, random_state=0, checkpoint=path).fit(X)
    saved = path.read_bytes()
    with pytest.raises(ValueError, match=f"other settings \\({next(iter(change))}="):
        model.set_params(**change).fit(X)
    with pytest.raises(ValueError, match="model='KMeans', not 'MiniBatchKMeans'"):
        MiniBatchKMeans(K, checkpoint=path).fit(X)
    assert path.read_bytes() == saved


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
def test_other_data_is_rejected(convert, path):
    model = KMeans(K, init=START, checkpoint=path).fit(convert(X))
    perturbed = X.copy()
    perturbed[1234, 3] = np.nextafter(perturbed[1234, 3], 0)
    others = [perturbed, X[::-1], X[:, ::-1], X[1:], X.astype(np.float64)]
    for rows, weights in [*((rows, None) for rows in others), (X, WEIGHTS)]:
        with pytest.raises(ValueError, match="other data or weights"):
            model.fit(convert(rows), sample_weight=weights)


def test_another_file_is_rejected_and_not_modified(path):
    model = KMeans(K, init=START, checkpoint=path).fit(X)
    for contents in (path.read_bytes()[:-50], b"x,y\n1,2\n"):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="damaged or is not a checkpoint"):
            model.fit(X)
        assert path.read_bytes() == contents


def test_warm_start_is_rejected(path):
    with pytest.raises(ValueError, match="warm_start"):
        GaussianMixture(K, warm_start=True, checkpoint=path).fit(X)


def test_a_path_that_cannot_be_written_fails_before_the_first_step(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        next(KMeans(K, checkpoint=tmp_path / "missing" / "fit").iter_fit(X))


def test_a_failed_write_keeps_the_last_checkpoint(path, monkeypatch):
    def raise_disk_full(*arguments, **options):
        raise OSError("No space left on device")

    stop_after(2, model := KMeans(K, init=START, checkpoint=path))
    saved = path.read_bytes()
    monkeypatch.setattr(np, "save", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        model.fit(X)
    assert path.read_bytes() == saved
    assert list(path.parent.iterdir()) == [path]


def test_progress_shows_the_iteration_the_rate_and_the_inertia(capsys):
    model = KMeans(K, init=START, max_iter=3, verbose=1).fit(X)
    output = capsys.readouterr().err.split("\r")[-1]
    assert "iteration 3/3" in output
    assert f" rows/s, inertia {model.history_[-1]['inertia']:.6g}" in output
