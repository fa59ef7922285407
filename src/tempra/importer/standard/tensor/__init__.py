"""Operators that move, index and select elements."""
