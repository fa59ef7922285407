"""Weights that stay narrower than the floats that they stand for, in the file and in memory."""
