"""What can be known with no GPU. The directory `stub` supplies a CuPy that needs none, in other processes."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from gpukmeans import kmeans_plusplus

HERE = Path(__file__).parent
ROOT, STUB = HERE.parent.parent, HERE / "stub"
COMPILE_JOBS = sorted(path.stem for path in (STUB / "compile_jobs").glob("*.py"))
INTERPRETED = [
    *(
        path.name
        for path in HERE.glob("test_cuda_*.py")
        if path.stem not in ("test_cuda_hardware", "test_cuda_models")
    ),
    *(f"stub/{path.name}" for path in STUB.glob("check_*.py")),
    "../test_registry.py",
]
TENSOR_CORE_KERNELS = "filter_kernel", "tabulate_kernel", "measure_rows_kernel"
# These round each product before they add it, as the portable code does.
UNFUSED_KERNELS = "brute_force_kernel", "recheck_kernel", "own_distances_kernel", "move_kernel"

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")


def run_python_with_stub(*args, **variables):
    path = os.pathsep.join([str(STUB), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    done = subprocess.run([sys.executable, *args], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
    return done.stdout


def assert_gpu_tests_pass(*selection):
    options = "-q", "-n0", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu and not slow"
    summary = run_python_with_stub("-m", "pytest", *options, *selection).splitlines()[-1]
    assert "skipped" not in summary


@pytest.mark.triton
@needs_triton
@pytest.mark.parametrize("path", sorted(INTERPRETED))
def test_in_the_interpreter(path):
    assert_gpu_tests_pass("-p", "interpreter", str(HERE / path))


def test_the_portable_code_of_every_model_keeps_to_what_cupy_allows():
    assert_gpu_tests_pass("-k", "cupy-portable")


@pytest.mark.triton
@needs_triton
@pytest.mark.parametrize("capability", ["80", "90", "120"])
def test_compiled_kernels(capability):
    output = run_python_with_stub(STUB / "compile_programs.py", *COMPILE_JOBS, STUB_CAPABILITY=capability)
    kernels = json.loads(output)
    sources = "".join(path.read_text() for path in (ROOT / "gpukmeans/kernels/cuda/programs").glob("*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"def (\w+_kernel)\(", sources))
    assert [kernel["name"] for kernel in kernels if kernel["spilled"]] == []
    assert max(kernel["shared"] for kernel in kernels) <= 99 << 10  # the least that a supported card has
    for kernel in kernels:
        name, instructions = kernel["name"], kernel["instructions"]
        assert name not in TENSOR_CORE_KERNELS or any("MMA" in op for op in instructions), name
        assert name not in UNFUSED_KERNELS or not any(op.startswith("DFMA") for op in instructions), name
        atomics = [op for op in instructions if op.startswith(("ATOM", "RED.", "REDG"))]
        assert not [op for op in atomics if ".F" in op or "CAS" in op], name


@pytest.mark.parametrize(
    ("name", "value"), [("device", "gpu"), ("device", "cuda:-1"), ("device", 0), ("kernels", "fast")]
)
def test_a_bad_placement_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be 'auto'.*, not {value!r}"):
        kmeans_plusplus([[0.0], [1.0]], 2, **{name: value})
