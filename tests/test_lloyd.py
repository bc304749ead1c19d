"""The Lloyd driver's extension point, and the versions that key cached labels."""

import pickle
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans.core.assigner import Assigner, Centers
from gpukmeans.core.lloyd import Lloyd
from gpukmeans.core.loop import iterate_until_converged
from gpukmeans.core.metrics import METRICS, Manhattan, Metric
from gpukmeans.estimators.inputs import Placement, prepare_input

X = np.array([[0.0], [1], [2], [3], [5], [100]])


class EqualSizeAssigner(Assigner):
    obeys_halt_flag = False

    def assign(self, block, centers):
        return np.arange(6, dtype=np.int32) // 3


@pytest.mark.parametrize(("base", "expected"), [(Metric, [[1], [36]]), (Manhattan, [[1], [5]])])
def test_the_driver_uses_the_assigner_of_the_metric(base, expected):
    class EqualSizeMetric(base):
        assigner = EqualSizeAssigner

    rows = prepare_input(X, None, EqualSizeMetric(), Placement("cpu", "portable"), 2, 1)
    run = iterate_until_converged(Lloyd(rows.source, rows.metric, rows.input_range, 0), X[[0, 5]], 10)
    assert run.converged
    assert_array_equal(run.parameters.array, expected)


def test_labels_are_computed_once_for_each_version():
    metric, centers = METRICS["euclidean"], Centers(X[[0, 5]])
    block = prepare_input(X, None, metric, Placement("cpu", "portable"), 2, 1).source.in_memory_block
    assigner = metric.get_assigner(block)
    with mock.patch.object(assigner.kernels, "assign", wraps=assigner.kernels.assign) as assign:
        assigner.assign(block, centers)
        assigner.assign(block, pickle.loads(pickle.dumps(centers)))
        assert assign.call_count == 1
        assigner.assign(block, Centers(centers.array))
        assert assign.call_count == 2
