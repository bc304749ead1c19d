"""Fast, exact, repeatable k-means and its family, on CPU and CUDA."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that the command's --help does not wait for scikit-learn.
# __init__.pyi lists the same names for editors and type checkers.
_EXPORTS = {
    "GaussianMixture": "estimators.mixture",
    "KMeans": "estimators.kmeans",
    "MiniBatchKMeans": "estimators.minibatch",
    "SoftKMeans": "estimators.soft",
    "choose_k": "estimators.selection",
    "kmeans_1d": "estimators.one_dimension",
    "kmeans_batched": "estimators.batched",
    "kmeans_plusplus": "estimators.seeding",
    "load": "estimators.storage",
    "silhouette_score": "estimators.selection",
}
_MODULES = ["datasets", "plot"]
__all__ = [*_EXPORTS, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _EXPORTS:
        globals()[name] = getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
