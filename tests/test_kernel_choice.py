"""The rule behind kernels="auto" on the CPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy.sparse import csr_array

from gpukmeans import KMeans, MiniBatchKMeans, kmeans_1d, kmeans_batched
from gpukmeans.kernels import jit_cache, kernel_choice
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.portable.pairwise import PairwiseKernels
from gpukmeans.kernels.portable.sums import SumKernels
from gpukmeans.kernels.registry import CACHE_PROBES

PREDICTION, SMALL_FIT = ProblemSize(1, 2, 2, "d"), ProblemSize(272, 2, 2, "d", 40)
LARGE_FIT = SMALL_FIT._replace(n_rows=10**6)


@pytest.fixture(autouse=True)
def reset_process_state(monkeypatch):
    monkeypatch.setattr(kernel_choice, "_small_job_seconds", 0.0)
    monkeypatch.setattr(kernel_choice, "_loaded", set())


def is_tuned(job, interface=SumKernels):
    return type(Backend(np, "cpu", "cpu", "auto", job).get(interface)) is not interface


def test_cached_kernels_are_used_from_the_second_fit(monkeypatch):
    monkeypatch.setattr(jit_cache, "is_compiled", lambda *_: True)
    jobs = [SMALL_FIT, PREDICTION, SMALL_FIT, PREDICTION]
    assert [is_tuned(job) for job in jobs] == [False, False, True, True]


def test_small_jobs_compile_only_after_five_seconds(monkeypatch):
    monkeypatch.setattr(jit_cache, "is_compiled", lambda *_: False)
    assert is_tuned(LARGE_FIT._replace(dtype="f"))
    assert not any(is_tuned(SMALL_FIT) for _ in range(int(5 / SMALL_FIT.portable_seconds) + 1))
    assert is_tuned(SMALL_FIT)


def test_kernels_that_are_not_bit_exact_depend_on_the_job_alone(monkeypatch):
    monkeypatch.setattr(kernel_choice, "_small_job_seconds", 100.0)
    assert is_tuned(LARGE_FIT, PairwiseKernels)
    assert not is_tuned(PREDICTION, PairwiseKernels)


def test_the_probes_find_every_implementation_that_has_run():
    X, options = np.random.default_rng(0).random((3000, 32)), {"kernels": "tuned", "random_state": 0}
    for metric in "euclidean", "cosine", "manhattan":
        KMeans(20, metric=metric, **options).fit(X).nearest_centers(X, 2)
    sparse = csr_array(X)
    sparse.data[0] = 0  # not canonical
    KMeans(20, **options).fit(sparse)
    MiniBatchKMeans(20, **options).fit(X)
    kmeans_batched(X.reshape(10, 300, 32), 3, **options)
    kmeans_1d(X[:, 0], 3, kernels="tuned")
    interfaces = {interface for interface, *_ in kernel_choice._loaded}
    found = {
        interface.__name__ for interface in interfaces if kernel_choice.is_compiled(interface, SMALL_FIT)
    }
    assert found == set(CACHE_PROBES)


def test_a_later_process_finds_only_the_dtype_that_was_compiled(tmp_path):
    """This fails if Numba changes the private cache index that `is_compiled` reads."""

    def run_fits(*arguments):
        script = (
            "import sys, numpy as np; from gpukmeans import KMeans\n"
            "for dtype in sys.argv[2:]:\n"
            "    X = np.arange(200, dtype=dtype).reshape(100, 2)\n"
            "    model = KMeans(2, init=X[:2], kernels=sys.argv[1]).fit(X)\n"
            "    print(model.backend_.split()[-2], 'numba' in sys.modules)"
        )
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", script, *arguments]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    assert run_fits("auto", "f", "f") == ["portable False"] * 2
    run_fits("tuned", "f")
    assert run_fits("auto", "f", "f", "d") == ["portable False", "tuned True", "portable True"]
