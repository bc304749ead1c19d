"""Tests that need a real card: CUDA tensors, many blocks racing each other, and indices past 2**31."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans import KMeans
from gpukmeans.datasets import blobs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("n", "width", "k", "dtype"),
    [(300_000, 3, 64, "f4"), (200_000, 16, 10, "f8"), (100_000, 128, 1024, "f2"), (20_000, 769, 256, "f4")],
)
def test_ten_reruns_give_the_same_bits_and_the_cpu_s_labels(n, width, k, dtype):
    X = blobs(n, width, 25, spread=1, random_state=0)[0].astype(dtype)
    options = {"n_clusters": k, "max_iter": 10, "refine": False, "random_state": 0, "kernels": "tuned"}
    first, *reruns = (KMeans(device="cuda", **options).fit(X) for _ in range(10))
    on_cpu = KMeans(device="cpu", **options).fit(X)
    assert first.backend_ == "cuda:0 (cupy), tuned kernels"
    for other in *reruns, on_cpu:
        assert_array_equal(other.labels_, first.labels_)
        assert_array_equal(other.cluster_centers_, first.cluster_centers_)
    assert {rerun.inertia_ for rerun in reruns} == {first.inertia_}
    assert_allclose(on_cpu.inertia_, first.inertia_, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_torch_tensors_are_read_in_place_on_their_stream(monkeypatch, dtype):
    import cupy
    import torch

    from gpukmeans.kernels.cuda.assignment import AssignmentKernels

    seen, assign = set(), AssignmentKernels.assign

    def watched(kernels, X, *args):
        seen.add((X.data.ptr, cupy.cuda.get_current_stream().ptr))
        return assign(kernels, X, *args)

    monkeypatch.setattr(AssignmentKernels, "assign", watched)
    host = torch.from_numpy(blobs(50_000, 16, 5, random_state=0)[0]).to(getattr(torch, dtype))
    device, start = torch.device("cuda", torch.cuda.device_count() - 1), host[:5].double().numpy()
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        rows = host.to(device).requires_grad_()
        model = KMeans(5, init=start).fit(rows)
        assert (rows.data_ptr(), stream.cuda_stream) in seen
        assert model.labels_.device == model.cluster_centers_.device == device
        expected = KMeans(5, init=start, device="cpu").fit(host)
        assert torch.equal(model.labels_.cpu(), expected.labels_)
        assert torch.equal(model.predict(rows).cpu(), expected.labels_)
        assert torch.equal(model.predict(host), expected.labels_)


def test_more_than_two_to_the_31_values():
    import cupy

    rows = cupy.zeros((2**24 + 9, 128), cupy.uint8)
    rows[-3:] = 200
    model = KMeans(2, init=np.array([[1.0] * 128, [150.0] * 128]), max_iter=1).fit(rows)
    assert model.cluster_sizes_.tolist() == [2**24 + 6, 3]
    assert model.cluster_centers_.tolist() == [[0] * 128, [200] * 128]
    assert model.labels_[-4:].tolist() == [0, 1, 1, 1]
