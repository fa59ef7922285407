"""How kernels hold the types from ml_dtypes, and the conversions that are instructions."""

from __future__ import annotations

from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton import spelling
from tempra.lowering.formulas.encodings import bits_type
from tempra.precision.formats import BF16, FP8
from tempra.symbolic.dtypes import F32, I8, U8, DType, is_added

_NATIVE = {BF16: ("tl.bfloat16", "bf16"), FP8: ("tl.float8e4nv", "fp8e4nv")}
_INSTRUCTIONS = {
    ("cast", F32, BF16): "{0}.to(tl.bfloat16)",
    ("cast", BF16, F32): "{0}.to(tl.float32)",
    # Triton moves a tile between layouts before a widening, but only after a conversion.
    ("cast", U8, F32): "{0}.to(tl.int32).to(tl.float32)",
    # The instruction for signed bytes is slow. Beside 2^23, a float's last place is worth 1.
    ("cast", I8, F32): "({0}.to(tl.uint8).to(tl.int32) ^ 0x4B000080)"
    ".to(tl.float32, bitcast=True) - 8388736.0",
    ("saturate", F32, I8): "intrinsics.to_int8({0})",
    ("saturate", F32, U8): "intrinsics.to_uint8({0})",
    ("saturate", F32, FP8): "{0}.to(tl.float8e4nv)",
    ("cast", FP8, F32): "{0}.to(tl.float32)",
}


def names(dtype: DType, gpu: Architecture) -> tuple[str, str]:
    """A type in a kernel's body and in its signature. One that the GPU lacks is held as bits."""
    if dtype == BF16 or (dtype == FP8 and gpu.has_fp8):
        return _NATIVE[dtype]
    plain = bits_type(dtype) if is_added(dtype) else dtype
    return spelling.type_name(plain), spelling.signature_type(plain)


def instruction(function: str, source: DType, target: DType, gpu: Architecture) -> str | None:
    """A format string that takes the operand."""
    if function == "bitcast":
        return f"{{0}}.to({names(target, gpu)[0]}, bitcast=True)"
    if FP8 in (source, target) and not gpu.has_fp8:
        return None
    return _INSTRUCTIONS.get((function, source, target))
