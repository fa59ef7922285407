"""The GPU back end: Triton source for each kernel, compiled ahead of time and chosen by timing."""
