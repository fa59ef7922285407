"""The types from ml_dtypes that products multiply in. Only the compiler imports this."""

from __future__ import annotations

from tempra.graph.dtypes import named

BF16 = named("bfloat16")
FP8 = named("float8_e4m3fn")
