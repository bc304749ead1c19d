"""The iteration loop that every model runs. It records the history and compares the runs."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from gpukmeans.arrays import Array


class IterationResult(NamedTuple):
    """One update, with the sizes and inertia of the assignment that produced it."""

    parameters: Any
    centers: Array
    sizes: Array
    inertia: float
    metrics: dict[str, float]  # further entries for the history
    converged: bool
    iteration: int = 0  # counted from 1 within a run


class Model(Protocol):
    def step(self, parameters: Any) -> IterationResult:
        """Gather statistics under `parameters`, and update them."""

    def cost(self, parameters: Any) -> float:
        """The objective that runs are compared by; lower is better."""


@dataclass
class RunState:
    """The progress of one run."""

    parameters: Any
    history: list[dict[str, float]] = field(default_factory=list)
    converged: bool = False


@dataclass
class MultiStartState:
    """The progress of a fit of several runs."""

    finished_count: int = 0
    best: RunState | None = None
    best_cost: float = 0.0  # the cost of `best`
    current: RunState | None = None


def find_best_run(
    model: Model,
    initialize: Callable[[], Any],
    n_init: int,
    max_iter: int,
    starts: MultiStartState | None = None,
) -> Generator[IterationResult, None, RunState]:
    """Advance `starts` in place through `n_init` runs, and return the first run with the lowest cost."""
    starts = starts or MultiStartState()
    set_step_limit = getattr(model, "set_step_limit", None)  # a model that has it computes steps ahead
    while starts.finished_count < n_init:
        run = starts.current = starts.current or RunState(initialize())
        while not run.converged and len(run.history) < max_iter:
            if set_step_limit:
                set_step_limit(max_iter - len(run.history))
            result = model.step(run.parameters)._replace(iteration=len(run.history) + 1)
            run.parameters, run.converged = result.parameters, result.converged
            run.history.append({"iteration": result.iteration, "inertia": result.inertia, **result.metrics})
            yield result
        cost = model.cost(run.parameters) if n_init > 1 else 0.0
        if starts.best is None or cost < starts.best_cost:
            starts.best, starts.best_cost = run, cost
        starts.finished_count, starts.current = starts.finished_count + 1, None
    assert starts.best is not None
    return starts.best


def iterate_until_converged(model: Model, parameters: Any, max_iter: int) -> RunState:
    """One complete run from `parameters`."""
    run = RunState(parameters)
    for _ in find_best_run(model, lambda: parameters, 1, max_iter, MultiStartState(current=run)):
        pass
    return run
