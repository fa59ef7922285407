"""Arithmetic, linear algebra, reductions, spectra and random numbers."""
