"""Seven workloads: pixels, a table, subvectors, image patches and two embedding tables.

The photographs ship with scikit-image; the embeddings download from the Hugging Face Hub on first use.
"""

import argparse
from collections.abc import Callable

import numpy as np
from platformdirs import user_cache_path

from gpukmeans.atomic import atomic_path

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class WorkloadUnavailableError(Exception):
    """A workload is not cached, and the package or download that provides its data is unavailable."""


def _load_photographs() -> list[np.ndarray]:
    from skimage import data

    return [data.astronaut(), data.coffee(), data.chelsea(), data.rocket()]


def sample_patches(n: int, shape: tuple[int, int]) -> np.ndarray:
    rng, photographs, parts = np.random.default_rng(0), _load_photographs(), []
    for photograph in photographs:
        gray = photograph.mean(axis=2).astype(np.float32)
        windows = np.lib.stride_tricks.sliding_window_view(gray, shape)
        tops = rng.integers(windows.shape[0], size=n // len(photographs))
        lefts = rng.integers(windows.shape[1], size=len(tops))
        parts.append(windows[tops, lefts].reshape(len(tops), -1))
    return rng.permutation(np.vstack(parts))


def _load_embeddings(model: str, tensor: str) -> np.ndarray:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(model, "model.safetensors"))[tensor]


def generate_clustered(n: int, n_features: int, groups: int, seed: int = 0) -> np.ndarray:
    """Generate overlapping Gaussians with unit variance and standard normal means."""
    rng = np.random.default_rng(seed)
    means = rng.standard_normal((groups, n_features))
    X = means[rng.integers(groups, size=n)]
    X += rng.standard_normal((n, n_features))
    return X


# name: (k, a function that makes the rows)
WORKLOADS: dict[str, tuple[int, Callable[[], np.ndarray]]] = {
    "photo": (64, lambda: np.vstack([photograph.reshape(-1, 3) for photograph in _load_photographs()])),
    "table": (10, lambda: generate_clustered(1_000_000, 16, groups=25)),
    "pq": (256, lambda: load_rows("gpt2").reshape(-1, 8)[:500_000]),
    "patch64": (256, lambda: sample_patches(400_000, (8, 8))),
    "patch128": (1024, lambda: sample_patches(200_000, (8, 16))),
    "minilm": (256, lambda: _load_embeddings(_MINILM, "embeddings.word_embeddings.weight")),
    "gpt2": (1024, lambda: _load_embeddings("distilbert/distilgpt2", "transformer.wte.weight")),
}


def load_rows(name: str) -> np.ndarray:
    """Return a workload's float32 rows, cached in the user's cache directory."""
    path = user_cache_path("gpukmeans-bench", ensure_exists=True) / f"{name}.npy"
    if not path.exists():
        try:
            X = WORKLOADS[name][1]()
        except (ImportError, OSError) as error:
            raise WorkloadUnavailableError(f"{path} does not exist and cannot be created: {error}") from error
        with atomic_path(path) as temporary:
            np.save(temporary, np.ascontiguousarray(X, dtype=np.float32))
    return np.load(path)


def sample_centers(X: np.ndarray, k: int) -> np.ndarray:
    """Return k distinct rows of X, chosen with a fixed seed."""
    rng = np.random.default_rng(1)
    candidates = np.unique(X[rng.choice(len(X), min(4 * k, len(X)), replace=False)], axis=0)
    return rng.permutation(candidates)[:k]


def load_workload(name: str, shrink: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return a workload's rows, with stride `shrink`, and its k initial centers."""
    X = np.ascontiguousarray(load_rows(name)[::shrink])
    return X, sample_centers(X, WORKLOADS[name][0])


def build_parser(description: str | None, workloads: bool = True) -> argparse.ArgumentParser:
    """Build a parser with the options that reduce a run."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--shrink", type=int, default=1, metavar="N", help="use N times fewer rows")
    if workloads:
        options.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    return options
