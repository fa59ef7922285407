"""Writing Triton source, and compiling it ahead of time."""
