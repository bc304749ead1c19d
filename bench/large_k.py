"""A vector index's coarse quantizer: k = 16,384 on 500,000 image patches of 128 pixels."""

from bench.harness import publish
from bench.lloyd import Results
from bench.peers import PEERS, select_fast_peers, time_lloyd
from bench.workloads import build_parser, sample_centers, sample_patches

ITERATIONS = 10


def main() -> None:
    options = build_parser(__doc__, workloads=False)
    options.add_argument("--all-peers", action="store_true", help="include peers that were slow in the trial")
    arguments = options.parse_args()
    X, k = sample_patches(500_000 // arguments.shrink, (8, 16)), 16_384 // arguments.shrink
    init, results = sample_centers(X, k), Results(ITERATIONS)
    rows, centers = X[: len(X) // 8], init[: k // 8]
    trial = time_lloyd(rows, centers, ITERATIONS)
    results.add_fits("trial", rows, len(centers), trial, stride=10)
    peers = PEERS if arguments.all_peers else select_fast_peers(trial)
    results.add_fits("index", X, k, time_lloyd(X, init, ITERATIONS, peers), stride=10)
    publish("large-k", results.format_rows())


if __name__ == "__main__":
    main()
