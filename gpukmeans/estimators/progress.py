"""The progress bar shown under `verbose`."""

import time
from collections.abc import Iterator

from gpukmeans.core.loop import IterationResult


def with_progress(
    steps: Iterator[IterationResult], max_rows: int, max_steps: int
) -> Iterator[IterationResult]:
    """Yield `steps`, of which `max_steps` would read `max_rows` rows in total."""
    from tqdm.auto import tqdm

    bar_format = "iteration {n_fmt}/{total_fmt} |{bar}| {elapsed}{postfix}"
    with tqdm(total=max_steps, bar_format=bar_format) as bar:
        start_time = time.perf_counter()
        for step in steps:
            rate = max_rows / max_steps / max(time.perf_counter() - start_time, 1e-9)
            bar.set_postfix_str(f"{rate:,.0f} rows/s, inertia {step.inertia:.6g}", refresh=False)
            bar.update(step.iteration - bar.n)
            yield step
            start_time = time.perf_counter()
