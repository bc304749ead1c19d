"""The tuned kernels on other processors and installations. Each test compiles in a new process."""

import gc
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest
import test_cpu_kernels as properties
from numpy.testing import assert_allclose
from scipy import sparse

import gpukmeans
from gpukmeans import KMeans

ARM = "aarch64-unknown-linux-gnu"
SSE2 = "+sse,+sse2"
AVX2 = f"{SSE2},+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+avx,+avx2,+fma,+bmi,+bmi2"


def run_in_new_process(function):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function).result()


def check_k_means():
    """Compare the k-means kernels with the portable ones, and return the target's properties."""
    from gpukmeans.kernels.cpu.simd import jit

    for make_rows in [properties.make_blobs, properties.make_half_integers, properties.make_corners]:
        properties.test_labels_as_centers_move(make_rows, "f4")
        properties.test_labels_and_distances_of_rows_on_a_boundary(make_rows, "f4")
        properties.test_seeding_keeps_exact_distances_and_finds_the_best_gain(make_rows, "f4")
    properties.test_sums_as_rows_change_cluster(properties.make_outliers, "f4")
    return jit.LANES, jit.REGISTERS, jit.HAS_FMA


def generate_results(kernels):
    """Yield a result from each of the other kernel interfaces."""
    X, labels = gpukmeans.datasets.blobs(1204, 19, 9, spread=4, random_state=0, dtype="f4")
    backend_options = {"kernels": kernels, "device": "cpu"}
    options = {"random_state": 0, **backend_options}
    model = KMeans(21, **options).fit(X)
    yield from [model.cluster_centers_, model.transform(X), *model.nearest_centers(X, 3)]
    yield from [model.transform(X[:3]), *model.nearest_centers(X[:3], 3)]
    for metric in ["cosine", "manhattan"]:
        yield KMeans(21, metric=metric, refine=False, **options).fit_transform(X)
    yield KMeans(21, refine=False, **options).fit_transform(sparse.csr_array(X * (X > 3)))
    yield gpukmeans.MiniBatchKMeans(21, **options).fit(X).cluster_centers_
    yield gpukmeans.SoftKMeans(9, max_iter=3, **options).fit(X).predict_proba(X)
    for covariance_type in ["full", "diag"]:
        yield gpukmeans.GaussianMixture(9, covariance_type=covariance_type, **options).fit(X).score_samples(X)
    yield from gpukmeans.kmeans_batched(X.reshape(4, -1, 19), 5, **options)
    yield from gpukmeans.kmeans_1d(X[:, 0], 5, kernels=kernels)
    yield gpukmeans.silhouette_score(X, labels, **backend_options)


def check_all_kernels():
    for index, pair in enumerate(zip(generate_results("tuned"), generate_results("portable"), strict=True)):
        assert_allclose(*pair, rtol=1e-4, atol=1e-4, err_msg=f"result {index}")
    return check_k_means()


@pytest.mark.parametrize(
    ("name", "features", "check", "expected"),
    [("haswell", AVX2, check_all_kernels, (8, 16, True)), ("x86-64", SSE2, check_k_means, (4, 16, False))],
    ids=["avx2", "sse2"],
)
def test_narrower_x86(monkeypatch, tmp_path, name, features, check, expected):
    if not all(llvm.get_host_cpu_features().get(feature[1:]) for feature in features.split(",")):
        pytest.skip(f"this {platform.machine()} processor cannot run code for {name}")
    monkeypatch.setenv("NUMBA_CPU_NAME", name)
    monkeypatch.setenv("NUMBA_CPU_FEATURES", features)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert run_in_new_process(check) == expected


def compile_for_arm():
    """Run the IR for Arm on this processor, then compile every kernel to Arm assembly."""
    from numba.core.codegen import JITCPUCodegen
    from numba.core.dispatcher import Dispatcher

    with mock.patch.object(JITCPUCodegen, "magic_tuple", return_value=(ARM, "generic", "+neon")):
        assert check_all_kernels() == (4, 32, True)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine, assembly = llvm.Target.from_triple(ARM).create_target_machine(features="+neon", opt=1), []
    for kernel in filter(lambda each: issubclass(type(each), Dispatcher), gc.get_objects()):
        is_helper = kernel.targetoptions.get("no_cpython_wrapper")
        if kernel.py_func.__module__.startswith("gpukmeans") and not is_helper:
            for code in kernel.inspect_llvm().values():
                assert "llvm.x86" not in code, kernel
                module = llvm.parse_assembly(code)
                module.triple, module.data_layout = ARM, str(machine.target_data)
                assembly.append(machine.emit_assembly(module))
    return "\n".join(assembly)


def test_arm_neon(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert re.search(r"fmla\s+v\d+\.4s", run_in_new_process(compile_for_arm))


def record_compilations():
    from numba.core import event

    X, _ = gpukmeans.datasets.blobs(3000, 5, 20, random_state=0, dtype="f4")
    with event.install_recorder("numba:compile") as recorder:
        KMeans(20, random_state=0, kernels="tuned", device="cpu").fit(X).transform(X)
    return [str(each.data["dispatcher"]) for _, each in recorder.buffer]


def test_second_process_compiles_nothing():
    record_compilations()
    assert run_in_new_process(record_compilations) == []


def test_unwritable_cache_directory(monkeypatch, tmp_path):
    # Files in place of the cache directories block root too, which permissions would not.
    package = Path(gpukmeans.__file__).parent
    copy = shutil.copytree(package, tmp_path / "gpukmeans", ignore=shutil.ignore_patterns("__pycache__"))
    for module in list(copy.rglob("__init__.py")):
        module.with_name("__pycache__").touch()
    for name in ["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"]:
        monkeypatch.setenv(name, str(copy / "__pycache__"))
    before = set(tmp_path.rglob("*"))
    script = """
import gpukmeans
model = gpukmeans.KMeans.from_centers([[0], [9]], kernels="tuned")
print(gpukmeans.__file__, model.predict([[1], [8]]), sep="\\n")
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.splitlines() == [str(copy / "__init__.py"), str(np.array([0, 1]))]
    assert set(tmp_path.rglob("*")) == before
