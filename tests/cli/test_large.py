"""Shards, streaming, Dask clusters and checkpoints give the in-memory result."""

import os

import numpy as np
import polars as pl
import pytest
from command import FAITHFUL, FAITHFUL_X, write_file

from gpukmeans.cli.files import dataset, shards
from gpukmeans.estimators import inputs

INIT = ["--init", "start.csv"]


@pytest.fixture
def files(cli):
    """Old Faithful as one array, and as directories of uneven shards."""
    write_file("start.csv", "2,90\n4,50\n")
    np.save("rows.npy", FAITHFUL_X)
    frame = pl.read_csv(FAITHFUL).with_row_index("id").with_columns(w=pl.col("id") % 3, note=pl.lit("007"))
    os.mkdir("arrays"), os.mkdir("tables")
    for number, rows in [(1, slice(100)), (2, slice(100, 100)), (9, slice(100, 103)), (10, slice(103, None))]:
        np.save(f"arrays/part{number}.npy", FAITHFUL_X[rows])
        frame[rows].write_parquet(f"tables/part{number}.parquet")


def force_streaming(monkeypatch):
    monkeypatch.setattr(dataset, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(inputs, "MAX_LOADED_BYTES", 0)
    monkeypatch.setattr(shards, "BLOCK_BYTES", 1000)


def record_reads(monkeypatch):
    read, reads = shards.Block.read, []
    monkeypatch.setattr(shards.Block, "read", lambda block, *args: reads.append(block) or read(block, *args))
    return reads


def assert_same(result, expected):
    for key in ["n_rows", "n_dropped", "sizes", "centers", "withinss", "totss"]:
        np.testing.assert_allclose(result[key], expected[key], rtol=1e-9, err_msg=key)


@pytest.mark.parametrize(
    "options",
    [
        ["rows.npy"],
        ["arrays", "--standardize", "--init", "unit.csv"],
        ["arrays", "--model", "gmm", "--columns", "2,1"],
        ["tables", "--weights", "w"],
        ["tables", "--columns", "eruptions,waiting", "--model", "soft", "--plot", "a.png"],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_streamed_results_equal_in_memory_results(cli, files, monkeypatch, options, suffix):
    write_file("unit.csv", "1,-1\n-1,1\n")
    read = getattr(pl, f"read_{suffix}")
    expected = cli.json("fit", *INIT, *options, "--labels", f"loaded.{suffix}")
    force_streaming(monkeypatch)
    assert_same(cli.json("fit", *INIT, *options, "--labels", f"streamed.{suffix}"), expected)
    loaded, streamed = read(f"loaded.{suffix}"), read(f"streamed.{suffix}")
    assert streamed.drop("distance").equals(loaded.drop("distance"))
    np.testing.assert_allclose(streamed["distance"], loaded["distance"], atol=1e-9)


def test_streamed_labels_keep_row_order_and_dropped_rows(cli, files, monkeypatch):
    cli("fit", FAITHFUL, *INIT, "--labels", "expected.npy")
    np.save("arrays/part3.npy", np.full((2, 2), np.nan))
    force_streaming(monkeypatch)
    assert "part3.npy: row 1, column 'x1'" in cli.error("fit", "arrays", *INIT)
    cli("fit", "arrays", *INIT, "--missing", "drop", "--labels", "labels.npy", "--save", "m.gkm")
    expected = np.insert(np.load("expected.npy"), 100, [-1, -1])
    np.testing.assert_array_equal(np.load("labels.npy"), expected)
    cli("predict", "m.gkm", "arrays", "--missing", "drop", "--labels", "again.npy")
    np.testing.assert_array_equal(np.load("again.npy"), expected)


def test_scratch_gives_the_same_fit_without_decoding_at_each_pass(cli, files, monkeypatch):
    force_streaming(monkeypatch)
    np.save("arrays/part3.npy", np.full((2, 2), np.nan))
    fit = ["fit", "arrays", "-k5", "--missing", "drop", "--standardize"]
    expected, before = cli.json(*fit), os.listdir()
    reads = record_reads(monkeypatch)
    assert cli.json(*fit, "--scratch", ".") == expected
    assert reads.count(reads[-1]) == 3  # to count rows, to standardize, and to copy
    assert os.listdir() == before
    assert "not a directory" in cli.error(*fit, "--scratch", "absent")


def test_a_fit_and_its_labels_take_few_passes_besides_the_iterations(cli, files, monkeypatch):
    force_streaming(monkeypatch)
    reads = record_reads(monkeypatch)
    result = cli.json("fit", "tables", "-k3", "--columns", "eruptions,waiting", "--labels", "labels.npy")
    assert reads.count(reads[-1]) <= result["n_iter"] + 8
    assert np.bincount(np.load("labels.npy")).tolist() == result["sizes"]
    np.testing.assert_allclose(result["totss"], len(FAITHFUL_X) * FAITHFUL_X.var(axis=0).sum())


def test_array_shards_are_checked_only_once(cli, files, monkeypatch):
    force_streaming(monkeypatch)
    reads = record_reads(monkeypatch)
    cli("fit", "arrays", "-k3")
    assert reads.count(reads[-1]) == 1


def test_a_mixture_with_init_does_not_depend_on_the_seed(cli, files):
    fit = ["fit", FAITHFUL, *INIT, "--model", "gmm", "--max-iter", "2"]
    assert len({str(cli.json(*fit, "--seed", seed)["centers"]) for seed in "0123"}) == 1


def test_shards_must_have_the_same_columns(cli, files):
    np.save("arrays/part3.npy", np.ones((2, 3)))
    assert "different columns" in cli.error("fit", "arrays", "-k2")


def test_a_dask_cluster(cli, files):
    from dask.distributed import LocalCluster

    jobs = [["tables", "--weights", "w", "--trace"], ["rows.npy", "--model", "gmm"], [FAITHFUL]]
    with LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        for job in jobs:
            outputs = ["--labels", "labels.npy", "--save", "m.gkm"]
            expected, labels = cli.json("fit", *job, *INIT, *outputs), np.load("labels.npy")
            result = cli.json("fit", *job, *INIT, *outputs, "--scheduler", cluster.scheduler_address)
            assert_same(result, expected)
            np.testing.assert_array_equal(np.load("labels.npy"), labels)


@pytest.mark.parametrize("model", ["kmeans", "gmm"])
def test_an_interrupted_fit_resumes(cli, files, monkeypatch, model):
    def interrupt_after_two(iterations, *_):
        yield next(iterations)
        yield next(iterations)
        raise KeyboardInterrupt

    fit = ["fit", "rows.npy", "-k5", "--model", model, "--tol", "1e-6"]
    expected = cli.json(*fit)
    with monkeypatch.context() as patch:
        patch.setattr("gpukmeans.estimators.base.with_progress", interrupt_after_two)
        assert cli.run(*fit, "--checkpoint", "state", "--progress") == 130
    for _ in range(2):  # the second run resumes from a finished checkpoint
        assert cli.json(*fit, "--checkpoint", "state", "--trace")["centers"] == expected["centers"]
    assert "checkpoint" in cli.error(*fit, "--checkpoint", "state", "--standardize").lower()


def test_progress(cli):
    cli("fit", FAITHFUL, "-k2", "--progress")
    assert all(word in cli.err for word in ["iteration", "rows/s", "inertia"])
