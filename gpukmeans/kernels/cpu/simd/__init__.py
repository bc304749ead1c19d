"""SIMD building blocks that kernels share.

Numba's cache does not detect an edit to a callee in another file. So a kernel calls only functions of its
own file and of this directory, whose hash is part of the name of the cache directory.
"""
