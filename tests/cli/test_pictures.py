"""Plots show the fitted model, and quantize preserves transparency."""

import numpy as np
import pytest
from command import FAITHFUL, FAITHFUL_X, write_file
from matplotlib.patches import Ellipse
from PIL import Image

import gpukmeans
from gpukmeans import plot
from gpukmeans.datasets import blobs


def test_scatter_colors_rows_by_label_and_marks_the_centers():
    model = gpukmeans.KMeans(3, random_state=0).fit(FAITHFUL_X)
    rows, centers = plot.scatter(model, FAITHFUL_X, names=["a", "b"]).axes[0].collections
    np.testing.assert_array_equal(rows.get_offsets(), FAITHFUL_X)
    np.testing.assert_array_equal(centers.get_offsets(), model.cluster_centers_)
    assert len(np.unique(np.column_stack([model.labels_, rows.get_facecolors()]), axis=0)) == 3


def test_a_histogram_counts_each_cluster():
    model = gpukmeans.KMeans(2, random_state=0).fit(FAITHFUL_X[:, :1])
    bars = [patch.get_data() for patch in plot.clusters(model, FAITHFUL_X[:, :1]).axes[0].patches]
    assert [(bar.values - bar.baseline).sum() for bar in bars] == pytest.approx(model.cluster_sizes_)


def test_high_dimensional_rows_are_sampled_and_projected():
    X, _ = blobs(30_000, 5, 3, random_state=0)
    ax = plot.clusters(gpukmeans.KMeans.from_centers(X[:3]), X).axes[0]
    assert "20,000 of 30,000 rows" in ax.get_title()
    variances = np.linalg.eigvalsh(np.cov(X.T))[:-3:-1]
    np.testing.assert_allclose(ax.collections[0].get_offsets().var(axis=0), variances, rtol=0.05)


def test_a_mixture_has_ellipses_and_blended_colors():
    model = gpukmeans.GaussianMixture(2, random_state=0).fit(FAITHFUL_X)
    ax = plot.scatter(model, FAITHFUL_X).axes[0]
    inner = next(artist for artist in ax.get_children() if isinstance(artist, Ellipse))
    expected = 2 * np.linalg.eigvalsh(model.covariances_[0]) ** 0.5
    np.testing.assert_allclose([inner.width, inner.height], expected)
    assert len(np.unique(ax.collections[0].get_facecolors().round(2), axis=0)) > 2


def test_convergence_draws_the_history():
    model = gpukmeans.KMeans(4, random_state=0).fit(FAITHFUL_X)
    drawn = plot.convergence(model).axes[0].lines[0].get_ydata()
    assert list(drawn) == [step["inertia"] for step in model.history_]


@pytest.mark.parametrize(
    "options", [[], ["--model", "gmm"], ["--model", "soft", "--columns", "1"]], ids=" ".join
)
def test_the_command_writes_each_plot(cli, options):
    outputs = ["--plot", "a.png", "--convergence", "b.png", "--animate", "c.gif"]
    cli("fit", FAITHFUL, "-k2", "--standardize", "--max-iter", "2", "--tol", "0", *options, *outputs)
    assert [Image.open(name).format for name in outputs[1::2]] == ["PNG", "PNG", "GIF"]
    assert Image.open("c.gif").n_frames >= 3


def test_choose_k_is_drawn(cli):
    cli("choose-k", FAITHFUL, "-k", "1-3", "--plot", "k.png")
    assert Image.open("k.png").format == "PNG"


@pytest.mark.parametrize("name", ["out.png", "out.webp", "out.tif"])
@pytest.mark.parametrize("alphas", [[255], [0, 255], range(256)], ids=["opaque", "binary", "gradient"])
def test_quantize_finds_the_colors_and_keeps_transparency(cli, alphas, name):
    rng = np.random.default_rng(0)
    expected = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200]])[rng.integers(3, size=(30, 40))]
    alpha = rng.choice(alphas, (30, 40))
    colors = np.where(alpha[..., None] > 0, expected + rng.integers(-9, 10, expected.shape), 255)
    Image.fromarray(np.dstack([colors, alpha]).astype(np.uint8)).save("in.png")
    cli("quantize", "in.png", "-k3", "-o", name)
    written = np.asarray(Image.open(name).convert("RGBA"))
    np.testing.assert_array_equal(written[..., 3], alpha)
    visible = written[alpha > 0, :3]
    assert len(np.unique(visible, axis=0)) == 3
    np.testing.assert_allclose(visible, expected[alpha > 0], atol=2)


def test_quantize_keeps_few_colors_and_rejects_invalid_files(cli):
    Image.new("RGB", (4, 3), (1, 2, 3)).save("in.png")
    cli("quantize", "in.png", "-o", "out.png")
    assert Image.open("out.png").convert("RGB").getcolors() == [(12, (1, 2, 3))]
    assert "cannot identify image" in cli.error("quantize", write_file("a.png", "text"), "-o", "out.png")
    assert "overwrite the input" in cli.error("quantize", "in.png", "-o", "in.png")


def test_quantize_scales_16_bits_and_rejects_float_pixels(cli):
    Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16)).save("in.png", transparency=0)
    cli("quantize", "in.png", "-o", "out.png")
    written = np.asarray(Image.open("out.png").convert("RGBA"))[0]
    assert (written[1:, 0].tolist(), written[:, 3].tolist()) == ([128, 255], [0, 255, 255])
    Image.new("F", (2, 2), 0.5).save("in.tif")
    assert "no fixed range" in cli.error("quantize", "in.tif", "-o", "out.png")
