"""Rounding to float16 with a check for overflow, as PTX that each thread runs on its own elements.

Triton's reductions would go through shared memory. Here a thread takes the largest magnitude of a
pack of its elements, for one instruction each, and no thread waits for another.
"""

from __future__ import annotations

from tempra.backends.cuda.targets import Architecture

MOST_PACKED = 16
_OVERFLOWS = "0f477FF000"  # 65520, the least float32 that rounds to infinity
_INFINITY = "0f7F800000"


def checked_rounding(pack: int, ignores_sign: bool, gpu: Architecture) -> tuple[str, str]:
    """The assembly and its constraints, for operands (value, status address, fault's number)."""
    outputs = max(pack // 2, 1)
    values = [f"${outputs + n}" for n in range(pack)]
    address, number = f"${outputs + pack}", f"${outputs + 2 * pack}"
    lines = [".reg .f32 peak, size; .reg .pred fails; .reg .s64 code; .reg .b16 low, high;"]
    for n, value in enumerate(values):
        lines.append(f"{'abs' if ignores_sign else 'mov'}.f32 {'size' if n else 'peak'}, {value};")
        lines += ["max.f32 peak, peak, size;"] * (n > 0)
    lines += [
        f"setp.ge.f32 fails, peak, {_OVERFLOWS}; setp.lt.and.f32 fails, peak, {_INFINITY}, fails;",
        f"cvt.s64.s32 code, {number}; @fails st.global.s64 [{address}], code;",
    ]
    if pack == 1:
        lines.append(f"cvt.rn.f16.f32 $0, {values[0]};")
    for n, (low, high) in enumerate(zip(values[::2], values[1::2], strict=False)):
        lines.append(
            f"cvt.rn.f16x2.f32 ${n}, {high}, {low};"
            if gpu.number >= 80
            else f"cvt.rn.f16.f32 low, {low}; cvt.rn.f16.f32 high, {high}; "
            f"mov.b32 ${n}, {{low, high}};"
        )
    results = ["=r" if pack > 1 else "=h"] * outputs
    return f"{{ {' '.join(lines)} }}", ",".join([*results, *"f" * pack, *"l" * pack, *"r" * pack])
