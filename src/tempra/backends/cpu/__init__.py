"""The CPU back end: kernels as LLVM IR, compiled to object code. `docs/cpu.md` explains it."""

from tempra.backends.cpu.compiler import compile_schedules
from tempra.backends.cpu.machines import find_target
from tempra.backends.cpu.precisions import precisions_of, why_slower

__all__ = ["compile_schedules", "find_target", "precisions_of", "why_slower"]
