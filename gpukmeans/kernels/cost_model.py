"""The estimate behind `device="auto"`: whether host rows are worth uploading to a GPU."""

from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.threads import get_thread_count

# Conservative estimates for a mid-range GPU, not measurements.
STARTUP_SECONDS = 2.0  # importing CuPy and Triton, opening the device and loading kernels
PASS_SECONDS = 3e-4  # launches and the wait for one small transfer
UPLOAD_RATE, READ_RATE, PRODUCT_RATE = 5e9, 3e11, 2e13  # bytes, bytes and multiplications per second
MIN_SPEEDUP = 1.5  # a margin for the error of both estimates


def is_gpu_faster(
    job: ProblemSize, item_bytes: int, is_streamed: bool = False, n_jobs: int | None = None
) -> bool:
    """Whether the tuned GPU kernels should be clearly faster than the tuned CPU kernels on host rows.

    The estimate ignores what is already loaded, so that a rerun gets the same device.
    """
    row_cycles = job.k * (job.n_features + 4) / 50 + job.n_features + 6
    cpu_seconds = job.pass_count * job.n_rows * row_cycles / (3e9 * get_thread_count(n_jobs) ** 0.8)
    byte_count = job.n_rows * job.n_features * item_bytes
    product_count = job.n_rows * job.k * (job.n_features + 64)
    pass_seconds = PASS_SECONDS + byte_count / READ_RATE + product_count / PRODUCT_RATE
    upload_seconds = (job.pass_count if is_streamed else 1) * byte_count / UPLOAD_RATE
    return MIN_SPEEDUP * (STARTUP_SECONDS + upload_seconds + job.pass_count * pass_seconds) < cpu_seconds
