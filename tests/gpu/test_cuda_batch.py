"""Batches of problems on a GPU."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans import kmeans_batched

pytestmark = pytest.mark.gpu


def problems(count):
    return np.random.default_rng(0).integers(9, size=(count, 131, 3)).astype("f4")  # with many ties


def test_a_batch_passes_its_self_check_and_gives_the_cpu_s_bits(recwarn):
    on_gpu, on_cpu = (
        kmeans_batched(problems(2), 18, max_iter=2, random_state=0, device=device, kernels=kernels)
        for device, kernels in [("cuda", "tuned"), ("cpu", "portable")]
    )
    assert not [warning for warning in recwarn if "portable kernels" in str(warning.message)]
    assert_array_equal(on_gpu.centers, on_cpu.centers)
    assert_array_equal(on_gpu.labels, on_cpu.labels)
    assert_allclose(on_gpu.inertia, on_cpu.inertia, rtol=1e-13)


def test_launches_do_not_grow_with_the_batch(monkeypatch):
    from gpukmeans.kernels.cuda.launch import Launcher

    def count_launches(problem_count):
        with mock.patch.object(Launcher, "__call__", autospec=True, side_effect=Launcher.__call__) as launch:
            kmeans_batched(
                problems(problem_count), 2, max_iter=1, random_state=0, device="cuda", kernels="tuned"
            )
        return launch.call_count

    count_launches(1)  # runs the self check
    assert count_launches(2) == count_launches(5) > 0
