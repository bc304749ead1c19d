"""`ci/gpu-check` at a tiny size, with stubs for CuPy, FlashLib and the CUDA features of torch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
STUBS = ROOT / "tests/gpu/stub"
CACHED_WORKLOADS = ["photo", "table", "pq", "patch64", "patch128", "gpt2"]  # minilm is unavailable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ci/gpu-check needs Linux")


@pytest.fixture
def run_gpu_check(tmp_path):
    pytest.importorskip("torch")
    data_directory = tmp_path / "cache/gpukmeans-bench"
    data_directory.mkdir(parents=True)
    for name in CACHED_WORKLOADS:
        np.save(data_directory / f"{name}.npy", np.random.default_rng(0).random((256, 12), np.float32))
    environment = {
        **os.environ,
        "PYTHON": sys.executable,
        "PYTHONPATH": os.pathsep.join(map(str, [tmp_path / "modules", STUBS / "peers", STUBS])),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "HF_HOME": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "1",
        "STUB_CAPABILITY": "75",  # too old for Triton, so that nothing is compiled
    }

    def run_command(*arguments, root=ROOT):
        command = [
            root / "ci/gpu-check",
            "--kernels=portable",
            "--shrink=100000",
            "-o",
            "results",
            *arguments,
        ]
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        path = tmp_path / "results/results.jsonl"
        records = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        return process, {record["case"]: record for record in records}

    return run_command


def test_every_stage_runs_and_its_results_can_be_published(run_gpu_check, tmp_path):
    selection = "--pytest-args=tests/test_minibatch.py -k cupy-portable"
    process, results = run_gpu_check("--workers=0", selection)
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-3000:]
    assert {result["stage"] for result in results.values()} == {"smoke", "tests", "lloyd", "calls"}
    skipped = {name for name, result in results.items() if result["status"] != "passed"}
    assert skipped == {"float32-minilm", "default-minilm"}

    section = (tmp_path / "results/gpu.md").read_text()
    for expected in "| float32-gpt2 |", "| choose_k |", "`stub_kernel` 1.50 (3)", "` on one Stub, with":
        assert expected in section
    checkout = tmp_path / "checkout"
    for name in "ci", "bench", "gpukmeans":
        shutil.copytree(ROOT / name, checkout / name)
    page = checkout / "docs/benchmarks.md"
    page.parent.mkdir()
    page.write_text("before\n<!-- gpu -->\nold\n<!-- /gpu -->\n")
    assert run_gpu_check("publish", root=checkout)[0].returncode == 0
    assert page.read_text() == f"before\n<!-- gpu -->\n{section}<!-- /gpu -->\n"


@pytest.mark.parametrize(
    ("source", "worker_count", "message"),
    [("raise ValueError('broken')", 0, "ValueError: broken"), ("import os; os._exit(7)", 2, "with code 7")],
)
def test_a_failing_case_does_not_stop_the_next(run_gpu_check, tmp_path, source, worker_count, message):
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules/flashlib.py").write_text(source)
    cases = "float32-photo", "default-photo"
    process, results = run_gpu_check("lloyd", f"--workers={worker_count}", "--cases", *cases)
    assert process.returncode == 1
    assert [(name, result["status"]) for name, result in results.items()] == [
        ("float32-photo", "failed"),
        ("default-photo", "passed"),
    ]
    assert message in results["float32-photo"]["message"]


@pytest.mark.parametrize("option", ["--case-timeout", "--stage-timeout"])
def test_cases_fail_after_a_timeout(run_gpu_check, option):
    process, results = run_gpu_check("calls", "--workers=0", f"{option}=0.01", "--cases", "mixture-*")
    assert process.returncode == 1
    assert [result["status"] for result in results.values()] == ["failed", "failed"]


def test_an_unknown_case_is_an_error(run_gpu_check):
    process, _ = run_gpu_check("calls", "--cases", "predcit")
    assert process.returncode == 2
    assert "'predcit' matches no case" in process.stderr
