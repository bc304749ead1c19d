"""The algorithms, written once over any source of rows and any set of kernels."""
