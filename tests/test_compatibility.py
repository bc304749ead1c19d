"""Models and checkpoints written by commit bf3e4bf open, and resume to that commit's results."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from stored_cases import CASES, X, get_centers, hash_platform_arithmetic

from gpukmeans import load

FIXTURES = Path(__file__).parent / "models" / "bf3e4bf"
# Zero tolerance wherever NumPy rounds as it did on the machine that wrote the files.
RTOL = 0 if (FIXTURES / "arithmetic.txt").read_text().strip() == hash_platform_arithmetic() else 1e-9


def assert_same_fit(model, expected):
    assert_allclose(get_centers(model), get_centers(expected), rtol=RTOL, strict=True)
    assert_array_equal(model.predict(X), expected.predict(X))
    for entry, expected_entry in zip(model.history_, expected.history_, strict=True):
        assert entry == pytest.approx(expected_entry, rel=RTOL, abs=RTOL)


def read_document(path, name):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(name))


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_resumes_without_repeating_iterations(name, tmp_path):
    model, iteration_count = CASES[name]
    path = shutil.copy(FIXTURES / f"{name}.checkpoint", tmp_path)
    resumed = clone(model).set_params(checkpoint=path)
    remaining_count = len(list(resumed.iter_fit(X)))
    assert remaining_count == len(list(clone(model).iter_fit(X))) - iteration_count > 0
    assert_same_fit(resumed, load(FIXTURES / f"{name}.model"))


@pytest.mark.parametrize("name", CASES)
def test_a_new_fit_stores_the_same_keys_and_values(name, tmp_path):
    model = clone(CASES[name][0]).fit(X)
    assert_same_fit(model, load(FIXTURES / f"{name}.model"))
    model.save(tmp_path / "model")
    document = read_document(tmp_path / "model", "model.json")
    expected = read_document(FIXTURES / f"{name}.model", "model.json")
    assert document["version"] == expected["version"] == 1
    assert document["fitted"].keys() == expected["fitted"].keys()


def test_a_loaded_model_continues_partial_fit():
    model = load(FIXTURES / "partial-fit-1.model").partial_fit(X[100:])
    expected = load(FIXTURES / "partial-fit-2.model")
    assert_allclose(model.cluster_centers_, expected.cluster_centers_, rtol=RTOL, strict=True)
    assert model.n_steps_ == expected.n_steps_ == 2
