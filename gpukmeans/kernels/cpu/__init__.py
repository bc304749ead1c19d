"""Numba kernels with explicit vectors, run on a pool of threads."""
