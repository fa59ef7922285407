"""Tensors in any device's memory, and their exchange with callers and other libraries."""
