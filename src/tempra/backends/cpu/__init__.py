"""The CPU back end: kernels as LLVM IR, compiled to object code. `docs/cpu.md` explains it."""
