"""fit, predict, choose-k and info match reference results."""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import naive
import numpy as np
import polars as pl
import pytest
from command import FAITHFUL, FAITHFUL_X, write_file

import gpukmeans
from gpukmeans.cli import main
from gpukmeans.datasets import gaussian_mixture

START = FAITHFUL.with_name("faithful-start.csv")
MODELS = [
    ["--model", "kmeans"],
    ["--metric", "cosine"],
    ["--metric", "manhattan"],
    ["--model", "minibatch"],
    ["--model", "soft"],
    ["--model", "gmm"],
    ["--model", "gmm", "--covariance", "diag"],
]


def test_old_faithful_matches_r(cli):
    result = cli.json("fit", FAITHFUL, "-k2", "--standardize")
    order = np.argsort(result["sizes"])
    assert (result["n_rows"], result["columns"]) == (272, ["eruptions", "waiting"])
    assert sorted(result["sizes"]) == [98, 174]
    centers = [[-1.2577669, -1.1993566], [0.7083975, 0.6754997]]
    np.testing.assert_allclose(np.array(result["centers_standardized"])[order], centers, atol=5e-8)
    np.testing.assert_allclose(np.array(result["withinss"])[order], [24.89206, 54.39134], atol=5e-6)
    in_minutes = np.array(centers) * FAITHFUL_X.std(axis=0, ddof=1) + FAITHFUL_X.mean(axis=0)
    np.testing.assert_allclose(np.array(result["centers"])[order], in_minutes, atol=1e-6)
    assert result["totss"] == pytest.approx(2 * 271)
    output = cli("fit", FAITHFUL, "-k2", "--standardize")
    for text in ["-1.2577669", "0.6754997", "24.89206", "54.39134", "85.4%", "Backend: cpu"]:
        assert text in output


def test_old_faithful_trace(cli):
    output = cli("fit", FAITHFUL, "--standardize", "--init", START, "--trace")
    sizes = ["/".join(pair) for pair in re.findall(r"sizes (\d+)/(\d+)", output)]
    assert sizes[:6] == ["137/135", "136/136", "103/169", "100/172", "99/173", "98/174"]


def test_one_headerless_column_equals_the_reference(cli):
    X, _ = gaussian_mixture([1, -1], [1, 1.5**2], [100, 200], random_state=0)
    np.savetxt("x.txt", X)
    result = cli.json("fit", "x.txt", "--init", write_file("start.txt", "2\n-2\n"))
    expected = naive.lloyd(X, [[2.0], [-2.0]])
    assert (result["sizes"], result["n_iter"]) == (expected.sizes.tolist(), expected.n_iter)
    np.testing.assert_allclose(result["centers"], expected.centers)
    np.testing.assert_allclose(result["withinss"], expected.cluster_inertia)


def test_two_correlated_gaussians(cli):
    covariances = [[[0.1, 0.2], [0.2, 0.5]], [[0.2, -0.2], [-0.2, 0.6]]]
    X, true_labels = gaussian_mixture([[2, 2], [-1, -1]], covariances, [100, 200], random_state=0)
    np.savetxt("x.csv", X, delimiter=",")
    cli("fit", "x.csv", "-k2", "--labels", "labels.npy")
    agreement = np.mean(np.load("labels.npy") == true_labels)
    assert max(agreement, 1 - agreement) >= 0.98


def test_weights_count_as_repeated_rows(cli):
    counts = np.arange(272) % 3
    pl.DataFrame({"n": counts, "b": FAITHFUL_X[:, 1], "a": FAITHFUL_X[:, 0]}).write_csv("weighted.csv")
    start = write_file("start.csv", "a,b\n2,50\n4,90\n")  # matched by name
    result = cli.json("fit", "weighted.csv", "--weights", "n", "--init", start)
    expected = naive.lloyd(FAITHFUL_X.repeat(counts, axis=0)[:, ::-1], [[50, 2], [90, 4]])
    assert result["sizes"] == expected.sizes.tolist()
    np.testing.assert_allclose(result["centers"], expected.centers)


def test_old_faithful_mixture(cli):
    result = cli.json("fit", FAITHFUL, "-k2", "--model", "gmm", "--tol", "1e-10")
    assert result["log_likelihood"] == pytest.approx(-1130.264, abs=1e-3)
    np.testing.assert_allclose(sorted(result["weights"]), [0.35587, 0.64413], atol=1e-5)


@pytest.mark.parametrize(("beta", "merged"), [(0.45, True), (0.65, False)])
def test_soft_centers_separate_above_the_critical_beta(cli, beta, merged):
    options = ["--model", "soft", "--beta", beta, "--tol", "1e-12"]
    first, second = cli.json("fit", FAITHFUL, "-k2", "--standardize", *options)["centers_standardized"]
    assert np.allclose(first, second, atol=0.01) == merged


@pytest.mark.parametrize("options", MODELS, ids=" ".join)
def test_predict_matches_columns_by_name(cli, options):
    outputs = ["--save", "m.gkm", "--labels", "fit.csv"]
    cli("fit", FAITHFUL, "-k3", "--standardize", "--trace", *options, *outputs)
    pl.read_csv(FAITHFUL).select("waiting", pl.lit(2.5).alias("extra"), "eruptions").write_csv("new.csv")
    fitted = pl.read_csv("fit.csv").select("cluster", "distance")
    for column_options in [[], ["--columns", "waiting,eruptions"]]:
        result = cli.json("predict", "m.gkm", "new.csv", "--labels", "out.csv", *column_options)
        assert pl.read_csv("out.csv").select("cluster", "distance").equals(fitted)
        assert result["sizes"] == np.bincount(fitted["cluster"], minlength=3).tolist()
    np.testing.assert_array_equal(gpukmeans.load("m.gkm").predict(pl.read_csv(FAITHFUL)), fitted["cluster"])


def test_predict_rejects_other_columns_and_corrupt_models(cli):
    cli("fit", FAITHFUL, "-k2", "--save", "m.gkm")
    assert "no column 'waiting'" in cli.error("predict", "m.gkm", write_file("a.csv", "eruptions,y\n1,2\n"))
    assert "has 2 columns" in cli.error("predict", "m.gkm", write_file("b.csv", "1.5,2,3\n"))
    truncated = write_file("cut.gkm", Path("m.gkm").read_bytes()[:-30])
    assert "damaged" in cli.error("predict", truncated, FAITHFUL)


def test_choose_k(cli):
    result = cli.json("choose-k", FAITHFUL, "--standardize", "-k", "1-3,5")
    assert (result["ks"], result["best_k"], result["silhouette"][0]) == ([1, 2, 3, 5], 2, None)
    assert result["inertia"][:2] == pytest.approx([542, 24.89206 + 54.39134])
    assert "Best k: 2" in cli("choose-k", FAITHFUL, "--standardize", "-k", "2-3")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "-k is required"),
        (["-k", "0"], "at least 1"),
        (["-k", "273"], "273 clusters from 272 rows"),
        (["-k2", "--beta", "1"], "--beta needs --model soft"),
        (["-k2", "--tol", "-1"], "tol"),
        (["-k2", "--device", "abacus"], "abacus"),
        (["-k3", "--init", START], "has 2 centers"),
        (["--init", START, "--columns", "waiting,1", "--weights", "depth"], "no column 'depth'"),
    ],
)
def test_invalid_options(cli, options, message):
    assert message in cli.error("fit", FAITHFUL, *options)


def test_info(cli):
    output = cli("info").lower()
    assert "cpu" in output and "cuda" in output


@pytest.mark.parametrize(
    ("arguments", "forbidden"),
    [
        (["--help"], {"numpy", "polars", "sklearn"}),
        (["fit", FAITHFUL, "-k2"], {"numba", "matplotlib", "pandas", "scipy.stats"}),
    ],
)
def test_small_jobs_skip_slow_imports(arguments, forbidden):
    command = [sys.executable, "-X", "importtime", "-m", "gpukmeans", *map(os.fspath, arguments)]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not [name for name in forbidden if re.search(rf"\| +{re.escape(name)}\b", imports)]


def test_the_report_can_be_captured_in_a_string():
    with contextlib.redirect_stdout(io.StringIO()) as report:
        assert main(["fit", str(FAITHFUL), "-k2"]) == 0
    assert report.getvalue().startswith("Rows: 272")
