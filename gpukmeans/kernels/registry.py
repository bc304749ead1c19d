"""The tuned implementation of each kernel interface, for each kind of device.

An interface is a class in `portable`. Its implementation is the subclass of the same name in the module that
the table gives. Modules load on first use, because Numba and Triton are slow to import.
"""

from importlib import import_module

from gpukmeans.kernels.base import Kernels

TUNED_MODULES: dict[str, dict[str, str]] = {
    "BatchKernels": {"cpu": "gpukmeans.kernels.cpu.batch", "cuda": "gpukmeans.kernels.cuda.batch"},
    "BatchSeedKernels": {
        "cpu": "gpukmeans.kernels.cpu.batch_seeding",
        "cuda": "gpukmeans.kernels.cuda.batch_seeding",
    },
    "CsrCanonicalizeKernels": {"cpu": "gpukmeans.kernels.cpu.csr_canonicalize"},
    "HartiganKernels": {"cpu": "gpukmeans.kernels.cpu.hartigan", "cuda": "gpukmeans.kernels.cuda.hartigan"},
    "KMeans1DKernels": {"cpu": "gpukmeans.kernels.cpu.kmeans_1d"},
    "ManhattanKernels": {
        "cpu": "gpukmeans.kernels.cpu.manhattan",
        "cuda": "gpukmeans.kernels.cuda.manhattan",
    },
    "ManhattanNeighborKernels": {"cuda": "gpukmeans.kernels.cuda.neighbors"},
    "ManhattanSeedKernels": {
        "cpu": "gpukmeans.kernels.cpu.manhattan",
        "cuda": "gpukmeans.kernels.cuda.manhattan",
    },
    "MeanKernels": {"cpu": "gpukmeans.kernels.cpu.means", "cuda": "gpukmeans.kernels.cuda.means"},
    "MedianKernels": {"cpu": "gpukmeans.kernels.cpu.medians", "cuda": "gpukmeans.kernels.cuda.medians"},
    "MixtureKernels": {"cpu": "gpukmeans.kernels.cpu.mixture", "cuda": "gpukmeans.kernels.cuda.mixture"},
    "NeighborKernels": {"cpu": "gpukmeans.kernels.cpu.neighbors", "cuda": "gpukmeans.kernels.cuda.neighbors"},
    "PairwiseKernels": {"cpu": "gpukmeans.kernels.cpu.pairwise", "cuda": "gpukmeans.kernels.cuda.pairwise"},
    "SegmentedSumKernels": {
        "cpu": "gpukmeans.kernels.cpu.segmented_sum",
        "cuda": "gpukmeans.kernels.cuda.segmented_sum",
    },
    "AssignmentKernels": {
        "cpu": "gpukmeans.kernels.cpu.assignment",
        "cuda": "gpukmeans.kernels.cuda.assignment",
    },
    "SeedKernels": {"cpu": "gpukmeans.kernels.cpu.seeding", "cuda": "gpukmeans.kernels.cuda.seeding"},
    "SparseKernels": {"cpu": "gpukmeans.kernels.cpu.sparse", "cuda": "gpukmeans.kernels.cuda.sparse"},
    "SparseSeedKernels": {"cpu": "gpukmeans.kernels.cpu.sparse"},
    "SumKernels": {"cpu": "gpukmeans.kernels.cpu.sums", "cuda": "gpukmeans.kernels.cuda.sums"},
    "NormalizeKernels": {
        "cpu": "gpukmeans.kernels.cpu.normalize",
        "cuda": "gpukmeans.kernels.cuda.normalize",
    },
}

# For each bit-exact CPU implementation, the kernels whose presence in Numba's cache shows that it has been
# compiled (see `jit_cache.is_compiled`). Any one entry suffices; an entry may require several kernels.
CACHE_PROBES: dict[str, tuple[str, ...]] = {
    "AssignmentKernels": (
        "assignment._compute_distances:X",
        "assignment._assign_exactly:X",
        "brute_force.assign_rows:X",
    ),
    "BatchKernels": ("batch._run_lloyd:X",),
    "BatchSeedKernels": ("batch_seeding._select_seeds:X",),
    "CsrCanonicalizeKernels": ("csr_canonicalize._sort_entries:values",),
    "HartiganKernels": ("hartigan._pack_rows:X",),
    "KMeans1DKernels": ("kmeans_1d._fill_layer",),
    "ManhattanKernels": ("manhattan._compute_distances:X", "manhattan._compute_costs:X"),
    "ManhattanSeedKernels": ("manhattan._compute_gains:X",),
    "MeanKernels": ("means._compute_means:values",),
    "MedianKernels": ("medians._compute_medians:X",),
    "NeighborKernels": ("neighbors._find_nearest:X", "small_query._recheck_pairs:X"),
    "NormalizeKernels": ("normalize._normalize_dense:X", "normalize._normalize_sparse:values"),
    "SeedKernels": ("kmeans_plusplus.encode_rows:X",),
    "SparseKernels": ("sparse_filter._estimate_distances:values",),
    "SparseSeedKernels": ("sparse._add_gains",),
    "SumKernels": ("sums._move_rows:X sums._compute_centers:centers",),
}
PREDICTION_CACHE_PROBES = CACHE_PROBES | {
    "SumKernels": ("sums._find_bit_range:bits",)
}  # only input validation


def get_tuned_class[Interface: Kernels](
    device_kind: str, interface: type[Interface]
) -> type[Interface] | None:
    """The implementation for "cpu" or "cuda", or None if that device runs the portable code."""
    module = TUNED_MODULES.get(interface.__name__, {}).get(device_kind)
    return getattr(import_module(module), interface.__name__) if module else None
