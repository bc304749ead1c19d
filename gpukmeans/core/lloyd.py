"""Lloyd's algorithm for every metric: an assigner labels the rows, and an accumulator moves the centers."""

import functools
import time
from collections import deque
from typing import NamedTuple

from gpukmeans.arrays import Array
from gpukmeans.core.accumulators import RecomputingAccumulator, RunningSumAccumulator, UpdateStatistics
from gpukmeans.core.assigner import Centers, as_versioned
from gpukmeans.core.assignment import compute_inertia
from gpukmeans.core.empty_clusters import find_zero_cost_centers, relocate_empty_clusters
from gpukmeans.core.loop import IterationResult
from gpukmeans.core.metrics import Metric
from gpukmeans.core.validation import InputRange
from gpukmeans.data.source import Source

# Limits on the iterations that a GPU runs for one wait. The time keeps Ctrl-C prompt.
FIRST_QUEUE_LENGTH, MAX_QUEUE_LENGTH, MAX_QUEUED_SECONDS, MAX_QUEUED_VALUES = 12, 32, 0.5, 1 << 25


class Iteration(NamedTuple):
    old_centers: Centers
    new_centers: Centers
    statistics: UpdateStatistics


class Lloyd:
    """The `Model` whose parameters are `Centers`, or initially an array. It stops by scikit-learn's rule."""

    def __init__(self, source: Source, metric: Metric, input_range: InputRange, tol: float) -> None:
        metric.validate_training_rows(source, input_range)
        accumulator = RunningSumAccumulator if metric.uses_running_sums else RecomputingAccumulator
        self.source, self.metric = source, metric
        self.accumulator = accumulator(source, metric, input_range.get_sum_formats(source), tol)
        self._find_zero_cost_centers = functools.cache(
            functools.partial(find_zero_cost_centers, source, metric)
        )
        self._queue: deque[Iteration] = deque()
        self._step_limit, self._queue_length = 1, FIRST_QUEUE_LENGTH
        self._iteration_seconds = 0.0

    def set_step_limit(self, count: int) -> None:
        """At most `count` consecutive steps will follow, so a GPU may compute that many at once."""
        self._step_limit = count

    def step(self, parameters: Centers | Array) -> IterationResult:
        centers, accumulator = as_versioned(parameters), self.accumulator
        if not self._queue or self._queue[0].old_centers.version != centers.version:
            self._queue = self._run_iterations(centers)
        _, new_centers, (sizes, inertia, shift) = self._queue.popleft()
        if inertia is None:
            inertia = self.cost(centers)
        converged = shift <= accumulator.min_shift
        if len(empty := accumulator.find_empty_clusters(sizes)):
            if (array := self._find_zero_cost_centers(len(sizes))) is not None:
                array, relocated_count = self.source.backend.asarray(array, self.source.dtype), 0
            else:
                array, relocated_count = relocate_empty_clusters(
                    self.source, self.metric, centers, empty, accumulator.compute_centers_without
                )
            new_centers, converged = Centers(array), relocated_count == 0
            shift = accumulator.compute_shift(array, centers.array)
        elif inertia == 0 or (shift == 0 and self._are_equal(new_centers, centers)):
            new_centers, shift, converged = centers, 0.0, True  # the same version, so its labels stay valid
        return IterationResult(new_centers, new_centers.array, sizes, inertia, {"shift": shift}, converged)

    def cost(self, parameters: Centers | Array) -> float:
        return self.source.sum(compute_inertia, self.metric, as_versioned(parameters))

    def _run_iterations(self, centers: Centers) -> deque[Iteration]:
        """Queue iterations from `centers` and wait once. They end at the first that needs a decision."""
        block, accumulator, path = self.source.in_memory_block, self.accumulator, [centers]
        assigner = block and self.metric.get_assigner(block)
        length = self._choose_queue_length(centers) if self._can_halt else 1
        self._step_limit = 1
        accumulator.begin(length, self._can_halt)
        start_time = time.perf_counter()
        while len(path) <= length:
            labels = assigner.assign(block, path[-1]) if block and assigner else None
            path.append(accumulator.update(labels, path[-1]))
            # The first update of all waits for the device, so it can be timed.
            self._iteration_seconds = self._iteration_seconds or time.perf_counter() - start_time
            if len(path) * self._iteration_seconds > MAX_QUEUED_SECONDS:
                break
        # The next step, or the final labeling, nearly always needs the labels of the last centers.
        statistics = accumulator.read(lambda: block and assigner and assigner.assign(block, path[-1]))
        self._iteration_seconds = (time.perf_counter() - start_time) / len(statistics)
        if assigner and accumulator.halted:
            assigner.rewind(path[len(statistics) - 1])
        # Empty clusters come in runs, and each wastes the launches queued after it.
        longer = min(max(4 * length, self._queue_length), MAX_QUEUE_LENGTH)
        self._queue_length = 2 if accumulator.halted else longer
        return deque(map(Iteration, path, path[1:], statistics))

    @functools.cached_property
    def _can_halt(self) -> bool:
        """Whether the rows are in memory, where their labels persist, under kernels that can be halted."""
        block = self.source.in_memory_block
        if block is None or not block.cache_bytes_per_row:
            return False
        return self.accumulator.obeys_halt_flag and self.metric.get_assigner(block).obeys_halt_flag

    def _choose_queue_length(self, centers: Centers) -> int:
        k, n_features = centers.array.shape
        return max(1, min(self._step_limit, self._queue_length, MAX_QUEUED_VALUES // (k * n_features)))

    def _are_equal(self, first: Centers, second: Centers) -> bool:
        xp = self.source.backend.xp
        return first.version == second.version or bool(xp.all(first.array == second.array))
