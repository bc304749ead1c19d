"""Line plots: convergence, and scores against the number of clusters."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gpukmeans.plot.scene import get_figure, prepare_axes


def convergence(model: Any, *, ax: Axes | None = None) -> Figure:
    """Plot the inertia, or a mixture's log-likelihood, at each iteration.

    Parameters
    ----------
    model : estimator
        A fitted model with `history_`.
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
    >>> plot.convergence(KMeans(3, random_state=0).fit(X)).axes[0].get_ylabel()
    'inertia'
    """
    history = model.history_
    sign, name = (-1, "log-likelihood") if hasattr(model, "means_") else (1, "inertia")
    ax = prepare_axes(ax)
    iterations = [record["iteration"] for record in history]
    _draw_curve(ax, iterations, [sign * record["inertia"] for record in history], "iteration", name)
    if hasattr(model, "inertia_"):
        ax.axhline(model.inertia_, color="grey", linestyle="--", linewidth=1, label="final")
        ax.legend(frameon=False)
    ax.set_title("Convergence")
    return get_figure(ax)


def choose_k(result: Any) -> Figure:
    """Plot inertia and silhouette against k, and mark the best k.

    Parameters
    ----------
    result : object
        The return value of `gpukmeans.choose_k`.

    Returns
    -------
    matplotlib.figure.Figure
        A new figure with two axes.

    Examples
    --------
    >>> from gpukmeans import choose_k, datasets, plot
    >>> X, _ = datasets.gaussian_mixture([0, 10, 20], 1.0, 50, random_state=0)
    >>> plot.choose_k(choose_k(X, [2, 3, 4], random_state=0)).get_suptitle()
    'Best k by silhouette: 3'
    """
    figure = Figure(figsize=(9, 4), dpi=120, layout="constrained")
    for ax, key in zip(figure.subplots(1, 2), ["inertia", "silhouette"], strict=True):
        _draw_curve(prepare_axes(ax), result.ks, getattr(result, key), "k", key)
        ax.axvline(result.best_k, color="grey", linestyle="--", linewidth=1)
    figure.suptitle(f"Best k by silhouette: {result.best_k}")
    return figure


def _draw_curve(ax: Axes, x: Any, y: Any, xlabel: str, ylabel: str) -> None:
    ax.plot(x, y, marker="o" if len(x) <= 60 else "", markersize=4)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
