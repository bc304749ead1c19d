"""Read input tables and write labeled tables."""
