"""Plots of rows colored by cluster, with the centers marked."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse

from gpukmeans.plot.scene import Scene, get_figure, prepare_axes

_HISTOGRAM_POINTS = 200_000
_MAX_NUMBERED_CENTERS = 20


def clusters(model: Any, X: Any, *, names: Sequence[str] | None = None, ax: Axes | None = None) -> Figure:
    """Plot the clusters with `histogram` (one feature), `scatter` (two) or `principal_components` (more).

    Parameters
    ----------
    model : estimator
        A fitted model.
    X : array-like of shape (n_samples, n_features)
        The rows. Large input is sampled with a fixed seed; the title gives the sample size.
    names : sequence of str or None, default=None
        The feature names. The default is `model.feature_names_in_`, or x1, x2 and so on.
    ax : matplotlib.axes.Axes or None, default=None
        The axes to draw on. The default is a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the axes.

    Examples
    --------
    >>> from gpukmeans import KMeans, datasets, plot
    >>> X, _ = datasets.blobs(300, 4, 3, random_state=0)
    >>> figure = plot.clusters(KMeans(3, random_state=0).fit(X), X)
    >>> figure.axes[0].get_title()
    '3 clusters, 300 rows'
    >>> figure.savefig("clusters.png")
    """
    view = {1: histogram, 2: scatter}.get(model.n_features_in_, principal_components)
    return view(model, X, names=names, ax=ax)


def histogram(model: Any, X: Any, *, names: Sequence[str] | None = None, ax: Axes | None = None) -> Figure:
    """Plot a histogram of one feature, stacked by cluster, with a line at each center.

    Parameters
    ----------
    model : estimator
        A fitted model.
    X : array-like of shape (n_samples, 1)
        The rows. Large input is sampled with a fixed seed; the title gives the sample size.
    names : sequence of str or None, default=None
        The feature names. The default is `model.feature_names_in_`, or x1, x2 and so on.
    ax : matplotlib.axes.Axes or None, default=None
        The axes to draw on. The default is a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the axes.

    Examples
    --------
    >>> from gpukmeans import KMeans, datasets, plot
    >>> X, _ = datasets.blobs(300, 1, 2, random_state=0)
    >>> plot.histogram(KMeans(2, random_state=0).fit(X), X, names=["length"]).axes[0].get_xlabel()
    'length'
    """
    return _draw_view(Histogram(Scene(model, X, names, _HISTOGRAM_POINTS)), ax)


def scatter(model: Any, X: Any, *, names: Sequence[str] | None = None, ax: Axes | None = None) -> Figure:
    """Plot two features with the cluster boundaries. Soft models and mixtures are shaded by responsibility.

    Parameters
    ----------
    model : estimator
        A fitted model.
    X : array-like of shape (n_samples, 2)
        The rows. Large input is sampled with a fixed seed; the title gives the sample size.
    names : sequence of str or None, default=None
        The feature names. The default is `model.feature_names_in_`, or x1, x2 and so on.
    ax : matplotlib.axes.Axes or None, default=None
        The axes to draw on. The default is a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the axes.

    Examples
    --------
    >>> from gpukmeans import KMeans, datasets, plot
    >>> X, _ = datasets.blobs(300, 2, 3, random_state=0)
    >>> plot.scatter(KMeans(3, random_state=0).fit(X), X, names=["a", "b"]).axes[0].get_ylabel()
    'b'
    """
    return _draw_view(Scatter(Scene(model, X, names)), ax)


def principal_components(
    model: Any, X: Any, *, names: Sequence[str] | None = None, ax: Axes | None = None
) -> Figure:
    """Plot the rows and centers on the first two principal components of the rows.

    Parameters
    ----------
    model : estimator
        A fitted model.
    X : array-like of shape (n_samples, n_features)
        The rows. Large input is sampled with a fixed seed; the title gives the sample size.
    names : sequence of str or None, default=None
        The feature names. The default is `model.feature_names_in_`, or x1, x2 and so on.
    ax : matplotlib.axes.Axes or None, default=None
        The axes to draw on. The default is a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the axes.

    Examples
    --------
    >>> from gpukmeans import KMeans, datasets, plot
    >>> X, _ = datasets.blobs(300, 5, 3, random_state=0)
    >>> plot.principal_components(KMeans(3, random_state=0).fit(X), X).axes[0].get_title()
    '3 clusters, 300 rows'
    """
    return _draw_view(Projection(Scene(model, X, names)), ax)


def _draw_view(view: "Histogram | Projection", ax: Axes | None) -> Figure:
    ax = prepare_axes(ax)
    view.draw_rows(ax)
    view.draw_centers(ax)
    ax.set_title(view.scene.format_title())
    return get_figure(ax)


class Histogram:
    def __init__(self, scene: Scene) -> None:
        if scene.n_features != 1:
            raise ValueError(f"A histogram needs one column, but X has {scene.n_features}.")
        self.scene = scene

    def draw_rows(self, ax: Axes) -> None:
        scene = self.scene
        values = scene.rows[:, 0]
        edges = np.histogram_bin_edges(values, int(np.clip(2 * np.sqrt(len(values)), 10, 120)))
        if (values % 1 == 0).all() and np.abs(values).max() < 2**50:  # equally many integers in each bin
            step = np.ceil(edges[1] - edges[0])
            edges = np.arange(values.min() - 0.5, values.max() + step, step)
        responsibilities = scene.model.predict_proba(scene.rows) if scene.is_soft else None
        labels = scene.model.predict(scene.rows)
        base = np.zeros(len(edges) - 1)
        for cluster, color in enumerate(scene.colors):
            weights = (labels == cluster) * 1.0 if responsibilities is None else responsibilities[:, cluster]
            top = base + np.histogram(values, edges, weights=weights)[0] * scene.n_rows / len(values)
            ax.stairs(top, edges, baseline=base, fill=True, color=color, alpha=0.8, linewidth=0)
            base = top
        ax.set(xlabel=scene.names[0], ylabel="rows", ylim=(0, 1.1 * base.max()))

    def draw_centers(self, ax: Axes) -> None:
        for cluster, (center,) in enumerate(self.scene.centers):
            ax.axvline(center, color="black", linestyle="--", linewidth=1)
            if len(self.scene.colors) <= _MAX_NUMBERED_CENTERS:
                transform = ax.get_xaxis_transform()
                ax.text(center, 0.99, f" {cluster}", transform=transform, va="top", weight="bold")


class Projection:
    def __init__(self, scene: Scene) -> None:
        if scene.n_features < 2:
            raise ValueError(f"Principal components need at least two columns, but X has {scene.n_features}.")
        self.scene = scene
        self.origin, self.axes, self.axis_names = self._compute_plane()

    def _compute_plane(self) -> tuple[np.ndarray, np.ndarray, list[str]]:
        from sklearn.utils.extmath import randomized_svd

        origin = self.scene.rows.mean(axis=0)
        rows = (self.scene.rows - origin) / self.scene.scale
        _, singular_values, directions = randomized_svd(
            np.vstack([rows, np.zeros_like(origin)]), 2, random_state=0
        )
        fractions = singular_values**2 / (np.vdot(rows, rows) or 1)
        names = [f"principal component {i + 1} ({fractions[i]:.0%} of variance)" for i in range(2)]
        return origin, (directions / self.scene.scale).T, names

    def project(self, points: np.ndarray) -> np.ndarray:
        return (points - self.origin) @ self.axes

    def draw_rows(self, ax: Axes) -> None:
        rows = self.scene.rows
        size = float(np.clip(12_000 / len(rows), 2, 20))
        x, y = self.project(rows).T
        ax.scatter(x, y, s=size, c=self.scene.predict_colors(rows)[1], linewidths=0, rasterized=True)
        ax.set(xlabel=self.axis_names[0], ylabel=self.axis_names[1])

    def draw_centers(self, ax: Axes) -> None:
        centers = self.project(self.scene.centers)
        covariances = self.scene.project_covariances(self.axes)
        for center, covariance, color in zip(centers, covariances, self.scene.colors, strict=False):
            variances, directions = np.linalg.eigh(covariance)
            angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
            for deviations in (1, 2):
                width, height = 2 * deviations * np.sqrt(variances.clip(0))
                ax.add_artist(Ellipse(center, width, height, angle=angle, fill=False, color=color * 0.6))
        xs, ys = centers.T
        if len(centers) > _MAX_NUMBERED_CENTERS:
            ax.scatter(xs, ys, s=18, c="black", marker="+", linewidths=1, zorder=3)
            return
        ax.scatter(xs, ys, s=230, c="white", edgecolors=self.scene.colors * 0.6, linewidths=2, zorder=3)
        for cluster, (x, y) in enumerate(centers):
            ax.text(
                x, y, str(cluster), ha="center", va="center_baseline", weight="bold", size=9, clip_on=True
            )


class Scatter(Projection):
    def _compute_plane(self) -> tuple[np.ndarray, np.ndarray, list[str]]:
        if self.scene.n_features != 2:
            raise ValueError(f"A scatter plot needs two columns, but X has {self.scene.n_features}.")
        return np.zeros(2), np.eye(2), self.scene.names

    def project(self, points: np.ndarray) -> np.ndarray:
        return points

    def draw_rows(self, ax: Axes) -> None:
        super().draw_rows(ax)
        ax.update_datalim(self.scene.centers)
        ax.autoscale_view()
        limits = (*ax.get_xlim(), *ax.get_ylim())
        resolution = 480 if len(self.scene.colors) <= 64 else 300
        x, y = np.meshgrid(np.linspace(*limits[:2], resolution), np.linspace(*limits[2:], resolution))
        labels, colors = self.scene.predict_colors(np.column_stack([x.ravel(), y.ravel()]))
        labels, image = labels.reshape(x.shape), 0.84 + 0.16 * colors.reshape(*x.shape, 3)
        image[:-1, :-1][(labels[:-1, :-1] != labels[1:, :-1]) | (labels[:-1, :-1] != labels[:-1, 1:])] = 0.35
        ax.imshow(image, origin="lower", extent=limits, aspect="auto", interpolation="bilinear", zorder=0)
