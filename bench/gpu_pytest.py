"""Stage tests: every test marked gpu. A fallback to the portable kernels is a failure."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

from bench.gpu_results import Result, ResultLog

ROOT = Path(__file__).parent.parent
MISSING_PACKAGE = re.compile(r"No module named '(?!gpukmeans|cupy|triton)\w+'")
INTERRUPT_TIMEOUT = 8  # seconds for pytest to write its report after SIGINT


def run_tests(log: ResultLog, pytest_args: list[str], worker_count: int, timeout: float) -> None:
    """Write tests.log as the tests run, then log each test that did not pass, and a summary."""
    report_path, start = log.output_directory / "tests.xml", time.monotonic()
    report_path.unlink(missing_ok=True)
    command = [
        *(sys.executable, "-u", "-m", "pytest", "-v", "--tb=short", "-m", "gpu and not slow"),
        *("--ignore=tests/cli", "--continue-on-collection-errors", "-p", "no:cacheprovider"),
        *(f"--numprocesses={worker_count}", f"--maxprocesses={worker_count}", f"--junitxml={report_path}"),
        *("-W", "error:Using the portable kernels:RuntimeWarning", *pytest_args),
    ]
    with (log.output_directory / "tests.log").open("w") as output:
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True)
    try:
        process.wait(timeout)
    except subprocess.TimeoutExpired:
        log.append(Result("tests", "timeout", "failed", f"unfinished after --stage-timeout={timeout:g}"))
    finally:
        _stop_process_group(process)

    tests = ElementTree.parse(report_path).iter("testcase") if report_path.exists() else []
    results = [_parse_test(test) for test in tests if test.get("name")]
    for result in results:
        if result.status != "passed":
            log.append(result)
    statuses = [result.status for result in results]
    counts = {status: statuses.count(status) for status in ("passed", "skipped", "failed")}
    # Exit code 1 also results from a module that imports a missing package.
    is_success = process.returncode in (0, 1) and counts["passed"] and not counts["failed"]
    status, message = ("passed", "") if is_success else ("failed", f"see {output.name}")
    log.append(Result("tests", "pytest", status, message, row=counts, seconds=time.monotonic() - start))


def _stop_process_group(process: subprocess.Popen) -> None:
    if process.poll() is None:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(INTERRUPT_TIMEOUT)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _parse_test(test: ElementTree.Element) -> Result:
    """A test may be skipped only because a package that the GPU code does not need is missing."""
    result = Result("tests", f"{test.get('classname')}::{test.get('name')}".lstrip(":"))
    for outcome in test:
        if outcome.tag in ("failure", "error", "skipped") and outcome.get("type") != "pytest.xfail":
            message = outcome.get("message", "")
            if missing := MISSING_PACKAGE.search(f"{message} {outcome.text}"):
                result.status, result.message = "skipped", missing[0]
            else:
                result.status, result.message = "failed", f"{outcome.tag}: {' '.join(message.split())[:200]}"
    return result
