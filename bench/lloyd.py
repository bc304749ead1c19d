"""20 Lloyd iterations on float32, float64 and uint8 rows, and predict, against the four peers."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from bench.harness import DOCS, Timing, compute_inertia, format_speedups, format_table, publish, time_jobs
from bench.peers import OURS, PEERS, compute_speedup, select_fast_peers, time_lloyd
from bench.workloads import build_parser, load_workload, sample_centers

ITERATIONS = 20
LIBRARIES = [OURS, *PEERS]


def convert_to_uint8(X: np.ndarray) -> np.ndarray:
    """Scale X to 0..255, clipping the lowest and highest 0.01% of values."""
    low, high = np.quantile(X[::17], [0.0001, 0.9999])
    return np.rint((X - low) * (255 / (high - low))).clip(0, 255).astype(np.uint8)


CONVERSIONS = {"float64": partial(np.asarray, dtype=np.float64), "uint8": convert_to_uint8}


class Results:
    """One table: a row of timings for each workload."""

    def __init__(self, iterations: int) -> None:
        self.iterations = iterations
        self.timings: dict[str, dict[str, Timing]] = {}
        self.rows: list[list[object]] = []

    def add(
        self, name: str, X: np.ndarray, k: int, timings: dict[str, Timing], suffixes: dict[str, str]
    ) -> None:
        cells = {key: f"{timing.seconds:#.3g}{suffixes.get(key, '')}" for key, timing in timings.items()}
        rate = len(X) * self.iterations / timings[OURS].seconds / 1e6
        shape = f"{len(X):,} × {X.shape[1]}, {k:,}"
        ratio = f"**{compute_speedup(timings):.1f}×**"
        self.rows.append([name, shape, *map(cells.get, LIBRARIES), rate, ratio])
        self.timings[name] = timings
        print(X.dtype, *self.rows[-1], sep=" | ", flush=True)

    def add_fits(self, name: str, X: np.ndarray, k: int, timings: dict[str, Timing], stride: int = 1) -> None:
        """Add timings with each inertia on `X[::stride]`: ours as a value, and each peer's as a ratio."""
        costs = {key: compute_inertia(X[::stride], timing.result.centers) for key, timing in timings.items()}
        suffixes = {library: f" ({cost / costs[OURS]:.4f})" for library, cost in costs.items()}
        self.add(name, X, k, timings, suffixes | {OURS: f" ({costs[OURS]:.4g})"})

    def format_rows(self) -> str:
        header = ["workload", "rows × features, k", *LIBRARIES, "our million rows/s", "ratio"]
        return format_table(header, self.rows)

    def format_section(self) -> str:
        speedups = format_speedups({name: compute_speedup(timings) for name, timings in self.timings.items()})
        return f"{self.format_rows()}\n\nAgainst the fastest peer on each workload: {speedups}."


def plot_speedups(results: Results) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes, width = figure.subplots(), 0.85 / len(LIBRARIES)
    all_timings, positions = results.timings.values(), np.arange(len(results.timings))
    colors = ["#d95f02", "#1f4e79", "#5b9bd5", "#7f7f7f", "#bfbfbf"]
    for i, library in enumerate(LIBRARIES):
        speeds = [compute_speedup(row) * row[OURS].seconds / row[library].seconds for row in all_timings]
        bars = axes.bar(positions + (i + 0.5) * width - 0.425, speeds, width, label=library, color=colors[i])
        if library == OURS:
            axes.bar_label(bars, fmt="{:.1f}×", fontweight="bold")
    labels = [f"{name}\n{shape}".replace(", ", "\nk = ") for name, shape, *_ in results.rows]
    axes.set_xticks(positions, labels)
    axes.set(title=f"{ITERATIONS} Lloyd iterations on float32, CPU", ylabel="speed (fastest peer = 1)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(LIBRARIES), frameon=False)
    (DOCS / "images").mkdir(exist_ok=True)
    figure.savefig(DOCS / "images" / "speed.png", dpi=110)


def main() -> None:
    options = build_parser(__doc__)
    options.add_argument("--also", nargs="*", choices=CONVERSIONS, default=list(CONVERSIONS), help="dtypes")
    options.add_argument("--all-peers", action="store_true", help="include peers that were slow on float32")
    arguments = options.parse_args()
    fits, predictions = {dtype: Results(ITERATIONS) for dtype in ["float32", *arguments.also]}, Results(1)
    for name in arguments.workloads:
        X, init = load_workload(name, arguments.shrink)
        k, timings = len(init), time_lloyd(X, init, ITERATIONS)
        fits["float32"].add_fits(name, X, k, timings)
        timings[OURS].result.predict(X)
        jobs = {library: partial(timing.result.predict, X) for library, timing in timings.items()}
        predictions.add(name, X, k, time_jobs(jobs, repeats=5, budget=0.3), {})
        peers = list(PEERS) if arguments.all_peers else select_fast_peers(timings)
        # Faiss and SuperKMeans only convert other dtypes to float32, so always keep the faster one.
        float32_peers = {peer: timings[peer] for peer in ("Faiss", "SuperKMeans") if peer in timings}
        peers += select_fast_peers(float32_peers)[:1]
        for dtype in arguments.also:
            rows = CONVERSIONS[dtype](X)
            fits[dtype].add_fits(name, rows, k, time_lloyd(rows, sample_centers(rows, k), ITERATIONS, peers))
    for dtype, results in fits.items():
        publish(f"lloyd-{dtype}", results.format_section())
    publish("predict", predictions.format_section())
    plot_speedups(fits["float32"])


if __name__ == "__main__":
    main()
