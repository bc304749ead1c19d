"""Animate the assignment and update steps of a fit as a GIF."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from gpukmeans.arrays import to_numpy
from gpukmeans.atomic import atomic_path
from gpukmeans.plot.scene import Scene, get_figure, prepare_axes
from gpukmeans.plot.views import Histogram, Projection, Scatter

_MAX_ITERATIONS = 20
_MAX_POINTS = 5000
_FRAME_MS = 700


def animate(
    model: Any,
    X: Any,
    path: str | os.PathLike[str],
    *,
    names: Sequence[str] | None = None,
    states: Sequence[Any] | None = None,
) -> None:
    """Write the assignment and update steps of a fit as a GIF.

    At most 20 iterations are shown. A longer fit is sampled geometrically, so early iterations dominate.

    Parameters
    ----------
    model : estimator
        The model. It is fitted to `X` in place, unless `states` is given.
    X : array-like of shape (n_samples, n_features)
        The rows. At most 5,000 are drawn.
    path : str or os.PathLike
        The output file.
    names : sequence of str or None, default=None
        The feature names. The default is `model.feature_names_in_`, or x1, x2 and so on.
    states : sequence or None, default=None
        The states that `model.iter_fit` yielded, to show a fit that has already run.

    Returns
    -------
    None

    Examples
    --------
    >>> from gpukmeans import KMeans, datasets, plot
    >>> X, _ = datasets.blobs(100, 2, 3, random_state=0)
    >>> plot.animate(KMeans(3, init=X[:3], max_iter=2), X, "fit.gif")
    """
    states = list(model.iter_fit(X)) if states is None else states
    scene = Scene(model, X, names, _MAX_POINTS)
    planar_view = Scatter if scene.n_features == 2 else Projection
    view = Histogram(scene) if scene.n_features == 1 else planar_view(scene)
    ax = prepare_axes()
    figure = get_figure(ax)
    figure.set_dpi(90)
    canvas = FigureCanvasAgg(figure)
    frames: list[Image.Image] = []

    def render_frame(title: str, before_update: dict[str, Any], after_update: dict[str, Any]) -> None:
        limits = {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()} if frames else {}
        ax.clear()
        ax.set(title=title, **limits)
        vars(scene.model).update(before_update)
        view.draw_rows(ax)
        old_centers = scene.centers
        vars(scene.model).update(after_update)
        if isinstance(view, Projection) and after_update is not before_update:
            tails, heads = view.project(old_centers), view.project(scene.centers)
            ax.plot(*np.stack([tails, heads]).transpose(2, 0, 1), "k:.", linewidth=1.5, markersize=8)
        view.draw_centers(ax)
        canvas.draw()
        figure.set_layout_engine("none")  # otherwise the axes would shift when the title changes
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))

    snapshots = [_get_fitted_attributes(model, state) for state in states]
    init = getattr(model, "init", "")
    start = None if isinstance(init, str) or callable(init) else {"cluster_centers_": np.asarray(init, float)}
    for i in _select_iterations(len(snapshots)):
        if previous := snapshots[i - 1] if i else start:
            render_frame(f"Iteration {states[i].iteration}: assign rows to centers", previous, previous)
            render_frame(f"Iteration {states[i].iteration}: update centers", previous, snapshots[i])
    render_frame(f"Result: {scene.format_title()}", vars(Scene(model, X, names, 1).model), {})
    # With a shared palette, each GIF frame stores only the changed pixels.
    first_and_last = Image.fromarray(np.vstack([np.asarray(frames[0]), np.asarray(frames[-1])]))
    palette = first_and_last.quantize(128)
    frames = [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames]
    durations = [_FRAME_MS] * (len(frames) - 1) + [4 * _FRAME_MS]
    with atomic_path(path) as temporary:
        frames[0].save(temporary, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0)


def _get_fitted_attributes(model: Any, state: Any) -> dict[str, Any]:
    """Return the fitted attributes that `model` would have if it had stopped at `state`."""
    if not hasattr(model, "means_"):
        return {"cluster_centers_": to_numpy(state.centers)}
    names = ["weights", "covariances", "precisions_cholesky"]
    attributes = {f"{name}_": to_numpy(getattr(state, name)) for name in names}
    return {"means_": to_numpy(state.centers)} | attributes


def _select_iterations(n_iterations: int) -> np.ndarray:
    if n_iterations <= _MAX_ITERATIONS:
        return np.arange(n_iterations)
    return np.unique(np.geomspace(1, n_iterations, _MAX_ITERATIONS).round().astype(int)) - 1
