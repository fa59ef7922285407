"""The host side of a program as C. It calls what `template/runtime/program.h` declares."""
