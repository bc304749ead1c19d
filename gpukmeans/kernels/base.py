"""The base class of the kernel interfaces, and the problem size that selects an implementation."""

import math
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from gpukmeans.kernels.backend import Backend


class ProblemSize(NamedTuple):
    """The size of a job (one public call), from which the device and the kernels are chosen."""

    n_rows: int
    n_features: int
    k: int
    dtype: str  # of the input, as its array library names it
    pass_count: float = 1  # the expected number of distance evaluations for each pair of row and center
    tuned_on_gpu: bool = False  # whether CUDA kernels do most of the work, so that host rows may be uploaded
    output_columns: int = 0  # of a result that has more than one value for each row

    @property
    def portable_seconds(self) -> float:
        """The estimated time on one core with the portable kernels."""
        per_row = self.k * (8 + self.n_features / 10) + 10 * self.n_features + 50
        return self.pass_count * ((self.n_rows * per_row + 3 * self.k * self.n_features) * 1e-9 + 1e-4)

    @property
    def is_fit(self) -> bool:
        return self.pass_count > 1

    @property
    def numpy_dtype(self) -> np.dtype:
        try:
            return np.dtype(self.dtype.rpartition(".")[2])
        except TypeError:  # bfloat16 without ml_dtypes, which is stored as float32
            return np.dtype(np.float32)


class Kernels:
    """A kernel interface. An instance serves one block of rows, so it may cache data about them."""

    is_bit_exact: ClassVar[bool] = True  # whether the tuned CPU results equal the portable ones bit for bit
    sets_backend_label: ClassVar[bool] = False  # whether it alone makes `backend_` "tuned" or "portable"
    threshold_divisor: ClassVar[float] = 1  # divides the size from which a job counts as large
    max_features: ClassVar[float] = math.inf  # above this, the portable kernels run

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend
        self.xp = backend.xp

    @property
    def obeys_halt_flag(self) -> bool:
        """Whether calls that are queued after a halting update (see `UpdateLog`) have no effect."""
        return False
