"""The precisions that products multiply in.

This imports ml_dtypes, which is slow, so loading an engine must not import it.
"""

from __future__ import annotations

from tempra.symbolic.dtypes import F16, F32, I8, DType, named

BF16 = named("bfloat16")
FP8 = named("float8_e4m3fn")

# From the most exact down, each with the type that it stores weights in.
TYPES: dict[str, DType] = {
    "fp32": F32,
    "tf32": F32,
    "fp16": F16,
    "bf16": BF16,
    "int8": I8,
    "fp8": FP8,
    "int4": named("uint4"),
}
HALVES = ("fp16", "bf16")
BYTES = ("int8", "fp8")
INT4 = "int4"  # It is for weights alone, which every target can decode.
QUANTIZED = (*BYTES, INT4)
