"""What a processor multiplies in, and where that pays."""

from __future__ import annotations

from tempra.backends.cpu.machines import machine_of
from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.program.records import Target
from tempra.symbolic import dims

_LEAST_DEPTH = 48  # Without VNNI, a shorter sum saves less than its conversions cost.


def precisions_of(target: Target) -> tuple[str, ...]:
    machine = machine_of(target)
    has_int8 = machine.has_sdot or not machine.is_arm
    return "fp32", *["bf16"] * machine.has_bfloat16, *["int8"] * has_int8


def why_slower(target: Target, product: Value, otherwise: str) -> str:
    """Why a product would gain nothing from 8 bits, or "" if it would gain."""
    op, weights = product.op, tuple(map(dims.typical, product.inputs[1].shape))
    if isinstance(op, p.Conv) and op.groups > 1 and weights[1] < 8:
        return "groups of few channels are limited by memory, not by arithmetic"
    if machine_of(target).multiplies_bytes:
        return ""
    depth = dims.typical(dims.product(weights[1:])) if isinstance(op, p.Conv) else weights[-2]
    if depth < _LEAST_DEPTH:
        return f"without VNNI, sums of only {depth} products are as fast in floats"
    return ""
