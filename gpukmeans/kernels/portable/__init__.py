"""Array-API kernels: the definition of every result, on NumPy and CuPy alike."""
