"""Triton kernels on CuPy arrays (docs/gpu.md). The device code is in `programs`; the rest drives it."""
