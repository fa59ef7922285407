"""ONNX has no atan2, so PyTorch exports it as a quotient, an Atan and two Wheres.

That spelling is NaN at (0, 0), and gives -pi for +pi on the negative axis. The spectrum of a real
signal has such points in every frame, so the spelling is imported as the function it stands for.
"""

from __future__ import annotations

import math

from tempra.graph import primitives as p
from tempra.graph.quantized import uniform
from tempra.graph.value import Value
from tempra.symbolic.dtypes import F64, I32, I64, computed_as


def exported_atan2(is_left: Value, turned: Value, angle: Value) -> Value | None:
    """atan2(y, x), if these are the inputs of where(x < 0, where(y > 0, a + pi, a - pi), a)."""
    if not (angle.is_map("atan") and angle.inputs[0].is_map("div") and turned.is_map("select")):
        return None
    (y, x), (is_above, up, down) = angle.inputs[0].inputs, turned.inputs
    is_spelling = (
        is_left.is_map("lt")
        and _has_inputs(is_left, x, 0)
        and (is_above.is_map("lt") or is_above.is_map("le"))
        and _has_inputs(is_above, 0, y)
        and _is_shifted(up, angle, math.pi)
        and _is_shifted(down, angle, -math.pi)
    )
    return _atan2(y, x) if is_spelling else None


def _is_shifted(value: Value, x: Value, amount: float) -> bool:
    if value.is_map("add"):
        return _has_inputs(value, x, amount) or _has_inputs(value, amount, x)
    return value.is_map("sub") and _has_inputs(value, x, -amount)


def _has_inputs(value: Value, *expected: Value | float) -> bool:
    def matches(found: Value, wanted: Value | float) -> bool:
        if isinstance(wanted, Value):
            return found is wanted
        number = uniform(found) if found.size == 1 else None
        # The tolerance admits float16's pi.
        return number is not None and math.isclose(number, wanted, rel_tol=1e-3)

    return all(map(matches, value.inputs, expected))


def _atan2(y: Value, x: Value) -> Value:
    """As in C, for signed zeros and infinities too."""
    dtype = y.dtype
    y, x = (operand.cast(computed_as(dtype)) for operand in (y, x))
    rise, run = y.map("abs"), x.map("abs")
    angle = rise.map("eq", run).select((rise > 0).cast(rise.dtype), rise / run).map("atan")
    angle = _has_sign_bit(x).select(math.pi - angle, angle)
    return _has_sign_bit(y).select(-angle, angle).cast(dtype)


def _has_sign_bit(x: Value) -> Value:
    return x.apply(p.Reinterpret(I64 if x.dtype == F64 else I32)) < 0
