"""Checked by mypy, never run. If an export were `Any`, mypy would report its ignore comment as unused."""

from typing import assert_type

import gpukmeans
from gpukmeans import KMeans

assert_type(KMeans(2).fit([[0], [1]]).score([[0]]), float)
assert_type(gpukmeans.choose_k([[0], [1]]).best_k, int)
assert_type(gpukmeans.__version__, str)
KMeans(n_clusters="2")  # type: ignore[arg-type]
gpukmeans.datasets.blobs()  # type: ignore[call-arg]
gpukmeans.no_such_export()  # type: ignore[attr-defined]
