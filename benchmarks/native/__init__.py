"""Engines that `tempra export` has turned into C libraries."""

COMMANDS = {"native": ("speed", "an exported C library, beside Python and ONNX Runtime's C API")}
