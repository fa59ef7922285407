"""Reduced precision: `accuracy` on real data, and speed on a `cpu` and a `gpu`."""
