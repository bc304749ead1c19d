"""Tests and benchmarks on a CUDA device.

stages:
  smoke    the device report, and small fits compared with the CPU's
  tests    every test marked gpu
  lloyd    Lloyd iterations beside FlashLib, with time by kernel, and the phases of a default fit
  calls    every other public call beside the CPU and plain torch
  publish  copy the results in the output directory to docs/benchmarks.md; needs no GPU

Each result is appended to results.jsonl in the output directory, and gpu.md is rebuilt from that file.
The exit status is 1 if any case failed.
"""

import argparse
import shlex
import sys
from fnmatch import fnmatch
from pathlib import Path

from bench.gpu_pytest import run_tests
from bench.gpu_results import ResultLog
from bench.gpu_runner import Settings, fill_caches, load_cases, run_cases
from bench.harness import replace_section
from gpukmeans.kernels.devices import get_cuda_unavailable_reason
from gpukmeans.kernels.threads import get_thread_count

DEVICE_STAGES = ["smoke", "tests", "lloyd", "calls"]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ci/gpu-check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help="default: all except publish")
    add("-o", "--output-directory", type=Path, default=Path("build/gpu-check"), metavar="PATH")
    add("--cases", nargs="+", default=["*"], metavar="GLOB", help="run only the cases with these names")
    add("--list", action="store_true", help="print the names of the cases and exit")
    add("--pytest-args", type=shlex.split, default=[], metavar="TEXT", help="as in --pytest-args='-k sums'")
    add("--kernels", choices=["tuned", "portable"], default="tuned")
    add("--shrink", type=int, default=1, metavar="N", help="use N times fewer rows")
    add(
        "--workers",
        type=int,
        default=min(16, get_thread_count(-1)),
        metavar="N",
        help="processes that run tests, or fill the compiler caches before timing; 0 if the caches are full",
    )
    add("--case-timeout", type=float, default=90, metavar="SECONDS")
    add("--stage-timeout", type=float, default=290, metavar="SECONDS")
    return parser


def main() -> int:
    parser = build_parser()
    arguments = parser.parse_args()
    stages = arguments.stages or DEVICE_STAGES
    if unknown := set(stages) - {*DEVICE_STAGES, "publish"}:
        parser.error(f"unknown stage {min(unknown)!r}: choose from {', '.join(DEVICE_STAGES)}, publish")
    if stages != ["publish"] and (reason := get_cuda_unavailable_reason()):
        sys.exit(f"gpu-check: {reason}")

    available = {stage: load_cases(stage) for stage in stages if stage not in ("tests", "publish")}
    cases = [
        (stage, name)
        for stage, names in available.items()
        for name in names
        if any(fnmatch(name, pattern) for pattern in arguments.cases)
    ]
    for pattern in arguments.cases:
        if available and not any(fnmatch(name, pattern) for _, name in cases):
            parser.error(f"--cases {pattern!r} matches no case; see --list")
    if arguments.list:
        print(*(f"{stage} {name}" for stage, name in cases), sep="\n")
        return 0

    log = ResultLog(arguments.output_directory, shlex.join([parser.prog, *sys.argv[1:]]))
    settings = Settings(arguments.kernels, arguments.shrink, arguments.case_timeout)
    timed_cases = [case for case in cases if case[0] != "smoke"]
    for stage in stages:
        selected = [case for case in cases if case[0] == stage]
        if stage == "publish":
            if not (section := log.format_section()):
                sys.exit(f"gpu-check: {arguments.output_directory} holds no benchmark results")
            replace_section("gpu", section)
        elif stage == "tests":
            run_tests(log, arguments.pytest_args, arguments.workers, arguments.stage_timeout)
        elif stage == "smoke":
            run_cases(selected, settings, max(1, arguments.workers), arguments.stage_timeout, log.append)
        else:
            if arguments.workers and timed_cases:  # one pool serves both timed stages
                fill_caches(timed_cases, settings, arguments.workers, arguments.stage_timeout)
                timed_cases = []
            run_cases(selected, settings, 1, arguments.stage_timeout, log.append)
    if log.failures:
        print(f"gpu-check: {len(log.failures)} failed: {', '.join(log.failures[:20])}", file=sys.stderr)
    return int(bool(log.failures))


if __name__ == "__main__":
    sys.exit(main())
