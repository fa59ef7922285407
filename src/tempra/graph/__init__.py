"""A graph of a few primitives, with their types and their NumPy meaning."""
