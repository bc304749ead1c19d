"""Greedy k-means++ on the device, from random numbers that the host supplies in advance."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.kernels.cuda.launch import bind, ceil_div, next_power_of_two
from gpukmeans.kernels.cuda.programs import seeding as programs
from gpukmeans.kernels.cuda.programs.seeding import (
    CURSOR,
    DONE,
    MAX_CANDIDATES,
    PHASE,
    SEED_COUNT,
    STATE_SIZE,
)
from gpukmeans.kernels.cuda.quantizer import MAX_FEATURES, Quantizer
from gpukmeans.kernels.cuda.self_test import count_copies
from gpukmeans.kernels.portable import seeding
from gpukmeans.kernels.portable.seeding import SeedingPlan

MAX_TRIALS = 16
MAX_ROUND_STEPS = 8  # a round is one draw, one table and this many steps, of which any may be out of phase
# Limits on the rounds for one wait. For a prompt Ctrl-C, values read limit the first, and time the others.
MAX_QUEUED_ROUNDS, MAX_FIRST_VALUES, MAX_QUEUED_SECONDS = 512, 1 << 30, 0.5
TABLE_BLOCK_M, MEASURE_TILE_SIZE = 128, 2048


class SeedKernels(seeding.SeedKernels):
    def select_seeds(self, plan: SeedingPlan, rng: np.random.RandomState) -> list[int]:
        (n_rows, n_features), xp = self.X.shape, self.xp
        if plan.trial_count > MAX_TRIALS or n_features > MAX_FEATURES:
            return super().select_seeds(plan, rng)
        max_steps = plan.count_steps(plan.k // 5 * 4)  # where its two bounds cross
        round_steps, uniforms_per_round = (
            min(max_steps, MAX_ROUND_STEPS),
            2 * plan.count_candidates(max_steps),
        )
        max_rounds = max(1, min(MAX_QUEUED_ROUNDS, MAX_FIRST_VALUES // (n_rows * (n_features + 64))))
        uniforms = xp.empty(MAX_QUEUED_ROUNDS * uniforms_per_round, dtype=xp.float64)
        state, seeds = self.backend.zeros(STATE_SIZE.value, np.int32), xp.empty(plan.k, dtype=xp.int64)
        state[SEED_COUNT.value] = 1
        queue_round = self._prepare_round(plan, max_steps, round_steps, state, uniforms, seeds)
        seed_count, seeds_per_round = 1, float(round_steps)
        while True:
            round_count = min(max_rounds, math.ceil(1.1 * (plan.k - seed_count) / seeds_per_round) + 1)
            rng_state, supplied = rng.get_state(legacy=False), round_count * uniforms_per_round
            uniforms[:supplied] = self.backend.asarray(rng.uniform(size=supplied))
            state[CURSOR.value] = 0
            start_time = time.perf_counter()
            for _ in range(round_count):
                queue_round()
            cells = to_numpy(state)
            round_seconds = (time.perf_counter() - start_time) / round_count
            max_rounds = max(1, int(min(MAX_QUEUED_ROUNDS, MAX_QUEUED_SECONDS / round_seconds)))
            rng.set_state(rng_state)
            rng.uniform(size=cells[CURSOR.value])
            seeds_per_round = max((cells[SEED_COUNT.value] - seed_count) / round_count, 0.5)
            seed_count = int(cells[SEED_COUNT.value])
            if cells[PHASE.value] == DONE.value:
                return to_numpy(seeds[1:seed_count]).tolist()

    @staticmethod
    def run_self_test(kernels: seeding.SeedKernels, X: Array, centers: Array) -> dict[str, Array]:
        """Each row is repeated on the device. That changes no draw's row of origin, and no choice."""
        backend, host = kernels.backend, to_numpy(X).astype(np.float64)
        copy_count = count_copies(X) if isinstance(kernels, SeedKernels) else 1
        closest = backend.asarray(((host - host[0]) ** 2).sum(axis=1).repeat(copy_count))
        kernels.initialize(backend.xp.repeat(X, copy_count, axis=0), None, closest)
        plan = SeedingPlan(12, min(2 + int(math.log(backend.job.k)), MAX_TRIALS), X.shape[1] // 2, 1e-9)
        return {"seeds": np.array(kernels.select_seeds(plan, np.random.RandomState(0))) // copy_count}

    def _prepare_round(
        self, plan: SeedingPlan, max_steps: int, step_count: int, state: Array, uniforms: Array, seeds: Array
    ) -> Callable[[], None]:
        """Allocate the scratch, and return the function that queues one round."""
        backend, xp, (n_rows, n_features) = self.backend, self.xp, self.X.shape
        quantizer, maxima = Quantizer(backend, self.X, self.X), backend.zeros(2, np.int32)
        packed, slot_count = quantizer.pack(self.X, maxima), plan.count_candidates(max_steps)
        chunk = 256 if backend.job.n_rows < 1 << 18 else 1024
        chunk_count, padded_count = ceil_div(n_rows, chunk), packed.codes.shape[0]
        trials, columns = (
            next_power_of_two(plan.trial_count, 8, MAX_TRIALS),
            next_power_of_two(n_features, 1, 256),
        )
        arguments: dict[str, Any] = {
            "state_ptr": state,
            "x_ptr": self.X,
            "closest_ptr": xp.ascontiguousarray(self.min_distances),
            "weights_ptr": self.weights,
            "n_rows": n_rows,
            "chunk_costs_ptr": xp.empty(chunk_count, dtype=xp.float64),
            "limits_ptr": xp.empty(n_rows, dtype=xp.float32),
            "max_errors_ptr": xp.empty(n_rows, dtype=xp.float32),
            "codes_ptr": packed.codes,
            "half_norms_ptr": packed.half_norms,
            "errors_ptr": packed.errors,
            "maxima_ptr": maxima,
            "scale_ptr": quantizer.transform[n_features:],
            "table_ptr": xp.empty((slot_count, padded_count), dtype=xp.float32),
            "padded_count": padded_count,
            "uniforms_ptr": uniforms,
            # The live candidates: their rows, their lines of the table, and the costs that reject them.
            "candidates_ptr": backend.zeros(MAX_CANDIDATES.value, np.int64),
            "slots_ptr": xp.empty(MAX_CANDIDATES.value, dtype=xp.int32),
            "thresholds_ptr": xp.empty(MAX_CANDIDATES.value, dtype=xp.float64),
            "list_ptr": xp.empty(n_rows, dtype=xp.int16),
            "partial_gains_ptr": xp.empty((chunk_count, 2 * trials), dtype=xp.float64),
            "seeds_ptr": seeds,
            "n_centers": plan.k,
            "trials": plan.trial_count,
            "max_steps": max_steps,
            "tie": plan.tie_tolerance,
            "N_FEATURES": n_features,
            "DEPTH": quantizer.depth,
            "CHUNK": chunk,
            "TRIALS": trials,
            "BATCH": min(MEASURE_TILE_SIZE // columns, 128),
            "BLOCK_D": columns,
            "BLOCK_M": TABLE_BLOCK_M,
            "BLOCK_N": 16 if n_features < 32 else 64,
        }

        bind(programs.start_kernel, arguments)(chunk_count)
        draw = bind(programs.draw_kernel, arguments)
        stage_count = 3 if quantizer.depth > 128 else 1
        tabulate = bind(programs.tabulate_kernel, arguments, num_stages=stage_count, **quantizer.tiling)
        choose = bind(programs.choose_kernel, arguments, max_registers=255)
        add = bind(programs.add_seed_kernel, arguments)

        def queue_round() -> None:
            draw(slot_count)
            tabulate(padded_count // TABLE_BLOCK_M)
            for _ in range(step_count):
                choose(chunk_count)
                add(chunk_count)

        return queue_round
