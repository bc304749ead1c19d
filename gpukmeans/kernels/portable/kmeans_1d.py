"""One layer of the dynamic program that partitions sorted values into segments."""

import numpy as np

from gpukmeans.kernels.base import Kernels


class KMeans1DKernels(Kernels):
    """Runs on the host, in NumPy.

    `sums` and `weights` are prefix sums of weight * value and of weight, from 0. The segment [t, i) has the
    gain (sums[i] - sums[t]) ** 2 / (weights[i] - weights[t]), and the optimal partition maximizes the total.
    """

    def extend_segments(
        self, gains: np.ndarray, sums: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each i, the maximum over t of `gains[t]` plus the gain of [t, i + 1), and the lowest such t.

        The best t is monotonic in i, so divide and conquer searches only between two known solutions.
        """
        count = len(gains)
        best_gains, starts = np.empty(count), np.empty(count, np.intp)
        for power in reversed(range(count.bit_length())):
            step = 1 << power
            ends = np.arange(step - 1, count, 2 * step)
            low = np.where(ends >= step, starts[ends - step], 0)
            high = np.where(ends + step < count, starts.take(ends + step, mode="clip"), ends)
            lengths = np.minimum(high, ends) - low + 1
            offsets = np.cumsum(lengths) - lengths
            segments = np.repeat(np.arange(len(ends)), lengths)
            candidates = np.arange(len(segments)) + (low - offsets)[segments]
            total = sums[ends + 1][segments] - sums[candidates]
            values = gains[candidates] + total * total / (weights[ends + 1][segments] - weights[candidates])
            best_gains[ends] = max_gains = np.maximum.reduceat(values, offsets)
            starts[ends] = np.minimum.reduceat(
                np.where(values == max_gains[segments], candidates, count), offsets
            )
        return best_gains, starts
