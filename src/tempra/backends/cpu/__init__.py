"""The CPU back end: kernels as LLVM IR, compiled to object code. `docs/cpu.md` explains it."""

from tempra.backends.cpu.backend import BACKEND

find_target = BACKEND.find_target
