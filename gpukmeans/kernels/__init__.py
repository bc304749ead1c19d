"""The performance-critical primitives.

An interface is a class in `portable`, which defines the result. A subclass under `cpu` or `cuda` computes it
faster. `registry` lists those, and `Backend.get` chooses between them.
"""
