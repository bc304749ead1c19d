"""The data for a plot: sampled rows, centers and colors, as NumPy arrays in the input's units."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.sparse import issparse

from gpukmeans.arrays import to_numpy

MAX_POINTS = 20_000
_MAX_VALUES = 4_000_000


def prepare_axes(ax: Axes | None = None) -> Axes:
    ax = ax or Figure(figsize=(7, 5), dpi=120, layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def get_figure(ax: Axes) -> Figure:
    return ax.figure.figure  # a subfigure's parent, or the figure itself


def sample_rows(X: Any, max_rows: int) -> np.ndarray:
    """Return a deterministic sample of at most `max_rows` rows, as float64."""
    if isinstance(X, Sequence) or hasattr(X, "columns"):
        X = np.asarray(X)
    n_rows, n_features = X.shape
    max_rows = min(max_rows, max(1000, _MAX_VALUES // n_features))
    if n_rows > max_rows:
        indices = np.sort(np.random.default_rng(0).choice(n_rows, max_rows, replace=False))
        X = (X.tocsr() if issparse(X) else X)[indices]
    return np.asarray(X.toarray() if issparse(X) else to_numpy(X), dtype=np.float64)


class Scene:
    def __init__(self, model: Any, X: Any, names: Sequence[str] | None, max_rows: int = MAX_POINTS) -> None:
        self.rows = sample_rows(X, max_rows)
        self.n_rows = X.shape[0] if hasattr(X, "shape") else len(X)
        self.n_features = self.rows.shape[1]
        if names is None:
            names = getattr(model, "feature_names_in_", [f"x{i + 1}" for i in range(self.n_features)])
        self.names = [str(name).replace("$", r"\$") for name in names]  # $ would start mathtext
        self.standardization = getattr(model, "standardization_", None)
        self.scale = self.standardization.scale if self.standardization else np.ones(self.n_features)
        self.is_soft = hasattr(model, "predict_proba")
        # Plots predict on few points, so avoid GPU startup and JIT compilation.
        self.model = copy.copy(model).set_params(device="cpu", kernels="portable")
        vars(self.model).pop("feature_names_in_", None)
        self.colors = _make_palette(len(self.centers))

    @property
    def centers(self) -> np.ndarray:
        model = self.model
        centers = to_numpy(model.means_ if hasattr(model, "means_") else model.cluster_centers_)
        return self.standardization.invert(centers) if self.standardization else centers.astype(np.float64)

    def project_covariances(self, axes: np.ndarray) -> np.ndarray:
        """Project a mixture's covariances onto `axes`, of shape (n_features, 2); empty for other models."""
        if not hasattr(self.model, "covariances_"):
            return np.empty((0, 2, 2))
        covariances, axes = to_numpy(self.model.covariances_), axes * self.scale[:, None]
        if self.model.covariance_type in ("diag", "spherical"):
            return (axes.T * covariances.reshape(len(covariances), 1, -1)) @ axes
        return np.broadcast_to(axes.T @ covariances @ axes, (len(self.colors), 2, 2))

    def predict_colors(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's label and color. Soft models blend the colors by responsibility."""
        if not self.is_soft:
            labels = self.model.predict(points)
            return labels, self.colors[labels]
        blocks = np.array_split(points, 1 + len(points) * len(self.colors) // _MAX_VALUES)
        results = [(p.argmax(axis=1), p @ self.colors) for p in map(self.model.predict_proba, blocks)]
        labels, colors = map(np.concatenate, zip(*results, strict=True))
        return labels, colors.clip(0, 1)

    def format_title(self) -> str:
        k, shown = len(self.colors), f"{len(self.rows):,} of " * (len(self.rows) < self.n_rows)
        return f"{k:,} cluster{'s' * (k > 1)}, {shown}{self.n_rows:,} rows"


def _make_palette(k: int) -> np.ndarray:
    if k <= 10:
        return colormaps["tab10"](np.arange(k))[:, :3]
    # Golden-ratio steps give consecutive cluster indices dissimilar colors.
    return colormaps["turbo"](0.05 + 0.9 * (np.arange(k) * 0.618034 % 1))[:, :3]
