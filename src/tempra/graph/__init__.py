"""Dimensions, scalar expressions, and a graph of a few primitives with their NumPy meaning."""
