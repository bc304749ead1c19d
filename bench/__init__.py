"""Benchmarks. Run one from the repository root as `python -m bench.NAME`."""

import os

# These restrict the peers' BLAS to an older instruction set. Unset them before NumPy loads.
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(name, None)
