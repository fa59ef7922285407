"""The GPU back end: Triton source for each kernel, compiled ahead of time and chosen by timing."""

from tempra.backends.cuda.program import compile_schedules
from tempra.backends.cuda.targets import find_target, precisions_of, why_slower

__all__ = ["compile_schedules", "find_target", "precisions_of", "why_slower"]
