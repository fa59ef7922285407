"""Choosing each kernel's tactic: first by a cost model, then by timing."""
