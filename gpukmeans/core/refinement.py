"""Escape a local optimum: search a quantized sample for better centers, and verify them on all rows."""

import numpy as np

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.core.assigner import Centers, as_versioned
from gpukmeans.core.assignment import assign_labels
from gpukmeans.core.breathing import SPLIT_OFFSET, breathe, get_max_depth, run_local_search
from gpukmeans.core.lloyd import Lloyd
from gpukmeans.core.loop import RunState, iterate_until_converged
from gpukmeans.core.metrics import Cosine, Metric
from gpukmeans.data.source import Block
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.portable.assignment import AssignmentKernels
from gpukmeans.kernels.portable.hartigan import MAX_NORM, HartiganKernels, estimate_row_cycles
from gpukmeans.kernels.portable.sums import SumKernels

# The budget. Work is a formula in the sizes (`estimate_row_cycles`), never a time, for reproducibility.
ROWS_PER_CLUSTER, MIN_ROWS, LARGE_SAMPLE_ROWS = 256, 20_000, 50_000  # in a sample
BASE_WORK, MAX_WORK = 5e7, 4e9
RUN_WORK_FRACTION = 1 / 16  # of the work of the first run without bounds
DRAW_CYCLES = 4  # for one random number
MIN_SWEEPS = 5  # fewer gain nothing

# Relative to the cost. A smaller gain is not worth a run on all rows; on a sample it may be noise.
MIN_GAIN, MIN_SAMPLED_GAIN = 1e-4, 1.5e-3
MIN_ACCEPTED_GAIN = 1e-7  # more than rounding can add to a step's inertia
MIN_QUANTIZED_STD = 10  # of a typical cluster in each feature, in quantization steps


def refine_centers(
    block: Block, model: Lloyd, run: RunState, max_iter: int, rng: np.random.RandomState
) -> Centers:
    """Centers of lower inertia than those of the converged `run`, or else the centers of `run`."""
    centers = as_versioned(run.parameters)
    proposal = _propose_centers(block, model.metric, centers, run, rng)
    if proposal is None:
        return centers
    inertia = model.cost(centers)
    trial = iterate_until_converged(model, block.backend.asarray(proposal), max_iter)
    return trial.parameters if trial.history[-1]["inertia"] < inertia * (1 - MIN_ACCEPTED_GAIN) else centers


def compute_sweep_budget(n_rows: int, n_features: int, k: int, n_iter: int) -> int:
    """The most sweeps over the sample. High-dimensional rows gain less from a sweep, and get fewer."""
    sweep_work = _get_sample_size(n_rows, k) * estimate_row_cycles(k, n_features)
    if k == 1 or MIN_SWEEPS * sweep_work > MAX_WORK:
        return 0
    base_work = min(BASE_WORK, sweep_work * 4000 / (n_features + 22))
    proportional_work = RUN_WORK_FRACTION * (n_iter + 10) * n_rows * estimate_row_cycles(k, n_features)
    return max(MIN_SWEEPS, int(min(base_work + proportional_work, MAX_WORK) / sweep_work))


def _get_sample_size(n_rows: int, k: int) -> int:
    size = max(ROWS_PER_CLUSTER * k, MIN_ROWS, min(n_rows // 20, LARGE_SAMPLE_ROWS))
    return size if n_rows > 1.5 * size else n_rows


def _propose_centers(
    block: Block, metric: Metric, current: Centers, run: RunState, rng: np.random.RandomState
) -> np.ndarray | None:
    centers, inertia = to_numpy(current.array), run.history[-1]["inertia"]
    (n_rows, n_features), k = block.X.shape, len(centers)
    max_sweeps = compute_sweep_budget(n_rows, n_features, k, len(run.history))
    if not max_sweeps or inertia == 0:
        return None
    labels, weights = assign_labels(block, metric, current), metric.get_seed_weights(block)
    if weights is None:
        cluster_weights = block.kernels(SumKernels).count_labels(labels, k)
    else:
        cluster_weights = np.bincount(to_numpy(labels), weights := to_numpy(weights), k)

    # Clusters so distant that they would make the quantization too coarse for the others are left unchanged.
    origin = centers[cluster_weights.argmax()].astype(np.float64)
    offsets = centers - origin
    norms = np.sqrt((offsets * offsets).sum(axis=1))
    is_near = norms <= (inertia / cluster_weights.sum() / n_features) ** 0.5 * MAX_NORM / MIN_QUANTIZED_STD
    if np.count_nonzero(is_near) < 2:
        return None

    X, size = block.X, _get_sample_size(n_rows, k)
    if size < n_rows or not is_near.all() or (weights is not None and not weights.all()):
        indices, weights = _draw_stratified_sample(
            block.backend, labels, weights, cluster_weights * is_near, size, rng
        )
        X = block.take(indices)
    kernels = _get_hartigan_kernels(block.backend)
    backend = kernels.backend
    X = backend.store(X)
    distances = backend.get(AssignmentKernels).compute_distances(X, backend.asarray(origin[None]), None)
    radius = max(float(distances.max()) ** 0.5, norms[is_near].max())
    if len(X) <= np.count_nonzero(is_near) or radius == 0:
        return None
    # The scale leaves headroom for rounding and for split centers.
    scale = (MAX_NORM - 2 * n_features**0.5) / (1 + 2 * SPLIT_OFFSET) / radius
    kernels.initialize(X, origin, scale, _to_integer_weights(weights, len(X)), k + get_max_depth(k))

    first = run_local_search(kernels, np.rint(offsets[is_near] * scale), max_sweeps)
    best = breathe(kernels, first, max_sweeps - len(first.costs), rng, should_restart=size < n_rows)
    threshold = first.cost * (1 - MIN_SAMPLED_GAIN) if size < n_rows else first.costs[1] * (1 - MIN_GAIN)
    if best.cost >= threshold:
        return None
    proposal = centers.copy()
    proposal[is_near] = best.centers / scale + origin
    if isinstance(metric, Cosine) and not proposal.any(axis=1).all():
        return None
    return metric.prepare_centers(proposal)


def _get_hartigan_kernels(backend: Backend) -> HartiganKernels:
    """The GPU's kernels if it has tuned ones, and otherwise the host's."""
    if backend.name != "cpu" and type(kernels := backend.get(HartiganKernels)) is not HartiganKernels:
        return kernels
    return backend.on_host().get(HartiganKernels)


def _draw_stratified_sample(
    backend: Backend,
    labels: Array,
    weights: np.ndarray | None,
    cluster_weights: np.ndarray,
    size: int,
    rng: np.random.RandomState,
) -> tuple[np.ndarray, np.ndarray]:
    """About `size` rows of the clusters with positive weight, and their inverse-probability weights.

    Half are allocated by cluster weight and half equally, so that a small cluster is not missed.
    """
    is_nonempty = cluster_weights > 0
    if size == labels.shape[0]:
        row_weights = is_nonempty[to_numpy(labels)] * (1.0 if weights is None else weights)
        return np.flatnonzero(row_weights), row_weights[row_weights > 0]
    equal_rates = 1 / (is_nonempty.sum() * np.where(is_nonempty, cluster_weights, 1))
    rates = is_nonempty * size / 2 * (1 / cluster_weights.sum() + equal_rates)
    xp, uniforms = backend.xp, _draw_uniforms(backend, int(rng.randint(2**31 - 1)), labels.shape[0])
    probabilities = xp.take(backend.asarray(rates, np.float32 if weights is None else np.float64), labels)
    if weights is not None:
        probabilities = probabilities * backend.asarray(weights)
    chosen = xp.nonzero(backend.asarray(uniforms) < probabilities)[0]
    indices, probabilities = to_numpy(chosen), to_numpy(xp.take(probabilities, chosen))
    return indices, (1.0 if weights is None else weights[indices]) / np.minimum(probabilities, 1, dtype=float)


def _draw_uniforms(backend: Backend, seed: int, count: int) -> np.ndarray:
    """`default_rng(seed).random(count, np.float32)`, on several threads. Two numbers take one 64-bit step."""
    uniforms = np.empty(count, np.float32)

    def fill_span(start: int, stop: int) -> None:
        generator = np.random.Generator(np.random.PCG64(seed).advance(start // 2))
        generator.random(dtype=np.float32, out=uniforms[start:stop])

    backend.map_spans(fill_span, count, DRAW_CYCLES, multiple=2)
    return uniforms


def _to_integer_weights(weights: np.ndarray | None, count: int) -> np.ndarray:
    if weights is None:
        return np.ones(count, np.int64)
    return np.ceil(weights / weights.sum() * 2.0**30).astype(np.int64)
