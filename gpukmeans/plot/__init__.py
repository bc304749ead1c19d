"""Plots of fitted models. Every function except `animate` returns a Matplotlib figure."""

from importlib.util import find_spec

if find_spec("matplotlib") is None:
    raise ImportError("gpukmeans.plot needs Matplotlib: pip install 'gpukmeans[plot]'")

from gpukmeans.plot.animation import animate
from gpukmeans.plot.curves import choose_k, convergence
from gpukmeans.plot.views import clusters, histogram, principal_components, scatter

__all__ = ["animate", "choose_k", "clusters", "convergence", "histogram", "principal_components", "scatter"]
