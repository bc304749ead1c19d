"""What does not depend on a card's speed: instructions for each score, pairs evaluated, and a fit's result.

`ci/gpu-counts` runs this with no GPU, in Triton's interpreter on a sample of the rows.
"""

import argparse
import re
import subprocess
import sys
import tempfile

import numpy as np

from bench.harness import format_table, replace_section
from bench.workloads import load_rows, load_workload
from gpukmeans import KMeans
from gpukmeans.arrays import to_numpy
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.dispatch import choose_backend

MAX_INSTRUCTIONS, MAX_EVALUATED_FRACTION = 5, 0.5
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)([^;]*);")


def count_instructions() -> str:
    """Compile the filter that the driver launches for 128 columns and k = 1,024, and read its inner loop."""
    import triton

    from gpukmeans.kernels.cuda import launch, tuning
    from gpukmeans.kernels.cuda.assignment import AssignmentKernels

    variants = []
    launch.load = lambda variant, device: lambda *args: variants.append(variant)
    tuning._get_card = lambda index: ("sm_90", tuning.HOPPER)
    search = AssignmentKernels(choose_backend(None, ProblemSize(1024, 128, 1024, "f"), "cuda", "tuned", None))
    search.min_bounded_work, X = 0, search.backend.zeros((1024, 128), np.float32)
    search.assign(X, X, cache_bytes_per_row=1024)
    variant = next(variant for variant in variants if variant.program.__name__ == "filter_kernel")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(variant.compile(90).asm["cubin"])
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    code = [
        (int(address, 16), opcode, operands) for address, opcode, operands in INSTRUCTION.findall(listing)
    ]
    loops = [
        [opcode for address, opcode, _ in code if int(operands.split("0x")[-1], 16) <= address <= end]
        for end, branch, operands in code
        if branch == "BRA"
    ]
    tiling = search.filter.tiling
    count = min(len(loop) for loop in loops if "HGMMA" in loop)
    count /= tiling.block_m * tiling.block_n / (32 * tiling.num_warps)
    if count > MAX_INSTRUCTIONS:
        sys.exit(f"{count:.2f} instructions a score is above the limit of {MAX_INSTRUCTIONS}")
    return (
        f"At 128 columns the filter's inner loop has **{count:.2f}** machine instructions for each score, "
        f"compiled for sm_90 by Triton {triton.__version__}."
    )


def measure_evaluated_fraction(name: str, row_count: int | None) -> list[object]:
    """The CUDA search follows the centers of a whole fit to convergence, for `row_count` of the rows."""
    from gpukmeans.kernels.cuda.assignment import AssignmentKernels

    X, start = load_workload(name)
    path = [start, *(state.centers for state in KMeans(len(start), init=start, device="cpu").iter_fit(X))]
    sample = np.ascontiguousarray(X[:: len(X) // (row_count or len(X))][:row_count])
    search = AssignmentKernels(
        choose_backend(None, ProblemSize(*X.shape, len(start), "f"), "cuda", "tuned", None)
    )
    search.min_bounded_work, on_device = 0, search.backend.store(sample)
    for centers in path:
        labels = search.assign(on_device, search.backend.store(centers), cache_bytes_per_row=5 * X.shape[1])
        np.testing.assert_array_equal(
            to_numpy(labels), KMeans.from_centers(centers, device="cpu").predict(sample)
        )
    fraction = int(search.filter.evaluated_count[0]) / (len(path) * len(sample) * len(start))
    return [name, len(sample), len(path), fraction]


def count_pairs(row_count: int | None) -> str:
    lines = [measure_evaluated_fraction(name, row_count) for name in ("patch128", "gpt2")]
    text = format_table(
        ["workload, k = 1,024", "rows counted", "passes", "fraction of pairs evaluated"], lines
    )
    if max(line[-1] for line in lines) > MAX_EVALUATED_FRACTION:
        sys.exit(f"{text}\nA fit evaluates more than {MAX_EVALUATED_FRACTION} of the pairs")
    return text


def check_default_fit(row_count: int | None) -> str:
    """A default fit of real embeddings, seeding and refinement included, must end as the CPU's does."""
    X = load_rows("minilm")[-(row_count or 0) :]
    k = round(len(X) ** 0.5 / 2)
    on_gpu, on_cpu = (KMeans(k, random_state=0, device=device).fit(X) for device in ("cuda", "cpu"))
    np.testing.assert_equal(on_gpu.backend_, "cuda:0 (cupy), tuned kernels")
    np.testing.assert_array_equal(on_gpu.cluster_centers_, on_cpu.cluster_centers_)
    np.testing.assert_array_equal(on_gpu.labels_, on_cpu.labels_)
    return (
        f"A default fit of {len(X):,} minilm rows, k = {k}, gives the CPU's centers and labels bit for bit."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", choices=["instructions", "pairs", "fit"])
    parser.add_argument("--rows", type=int, metavar="N", help="use N of the rows (default: all)")
    parser.add_argument("--publish", action="store_true", help="write the result to docs/benchmarks.md")
    arguments = parser.parse_args()
    if arguments.count == "instructions":
        text = count_instructions()
    else:
        text = (count_pairs if arguments.count == "pairs" else check_default_fit)(arguments.rows)
    print(text)
    if arguments.publish:
        replace_section(f"gpu-{arguments.count}", text)


if __name__ == "__main__":
    main()
