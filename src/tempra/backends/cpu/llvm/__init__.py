"""Writing LLVM IR: scalar expressions as vector instructions, and IR as object code."""
