"""Choose, by dataflow, which tensors are stored in half precision and which in FP32.

Products multiply in half precision, and the tensors between them are stored so. All other
arithmetic is float32 in registers. Whatever might leave float16's range or need the missing digits
(sums, squares, exponentials, masks, positions) stays float32 until a normalization or a product
takes it. The tensors of a model that is itself float16 are widened where that is asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from tempra.graph import primitives as p
from tempra.graph.encoded import Decode
from tempra.graph.graph import Graph, ancestors
from tempra.graph.value import Value
from tempra.precision.formats import HALVES, QUANTIZED, TYPES
from tempra.precision.overrides import RequestedPrecisions
from tempra.precision.quantizer import products_of
from tempra.precision.weights import overflows_fp16, underflows_fp16
from tempra.program.settings import BuildSettings
from tempra.symbolic.dtypes import F16, F32, DType, is_float

_MOVES = (*p.VIEWS, p.Concat, p.Pad, p.Update, p.Gather)
_COMPUTES = (p.Map, p.Dequantize, p.Reduce, p.Pool, p.Softmax, p.Normalize, *p.PRODUCTS)
_KEEPS_RANGE = {"add", "sub", "mul", "min", "max", "neg", "abs", "select", "tanh", "erf", "sigmoid"}
_OUT_OF_RANGE = "its result is likely to leave the range of fp16"


@dataclass(frozen=True)
class HalfPrecisionChoice:
    products: dict[Value, str]  # the precision of each that does not just follow its operands' type
    stored: dict[Value, DType]  # the type in memory, where that is not the value's own
    weights: dict[str, DType]  # those that are rounded once, before they are stored
    reasons: dict[Value, str]  # why a value stays in float32


def choose_half_precision(graph: Graph, settings: BuildSettings) -> HalfPrecisionChoice:
    requested, values = RequestedPrecisions.of_build(settings), list(graph)
    every, wide_nodes = list(products_of(graph)), set(settings.wide_results)
    products = {x: requested.float_of(x) for x in every if x.inputs[0].dtype == F32}
    stored = _used_only_as_factors(values, products)
    weights = {x.op.name: dtype for x, dtype in stored.items() if isinstance(x.op, p.Weight)}
    at_risk = {x for x in values if x.inputs and not wide_nodes.isdisjoint(x.nodes)}
    reasons = {}
    if requested.otherwise in HALVES:
        half = TYPES[requested.otherwise]
        others = {x for x, precision in products.items() if precision != requested.otherwise}
        narrow = [x for x in every if x not in others and x.inputs[0].dtype.itemsize <= 4]
        feeding = set(ancestors(x for product in narrow for x in factors_of(product)))
        kept = others | {x for x in values if x.inputs and requested.of(x) == "fp32"}
        large = {x for x in values if _is_wide_weight(x, settings)}
        unfit = at_risk | large if half == F16 else set()
        moderate = _moderate(values, kept | unfit)
        stored |= dict.fromkeys(moderate & feeding - read_by(others), half)
        weights |= {
            x.op.name: half
            for x in feeding - unfit
            if isinstance(x.op, p.Weight) and _is_only_looked_up(x) and x.dtype == F32
            if kept.isdisjoint(x.users) and not underflows_fp16(graph.weights[x.op.name])
        }
        reasons = {
            x: _OUT_OF_RANGE if x in unfit else _why_wide(x, moderate)
            for x in values
            if x in feeding and x.name and x.dtype == F32 and x.inputs and not x.is_constant
            if x not in stored and x not in moderate and x not in kept
            if not isinstance(x.op, (*_MOVES, *p.PRODUCTS))
        }
    stored = {
        x: dtype
        for x, dtype in stored.items()
        if x.dtype == F32 and not x.is_constant and not isinstance(x.op, _MOVES)
    }
    weights = {name: dtype for name, dtype in weights.items() if name not in graph.pinned}

    raised = {
        x: precision
        for x in every
        if x.inputs[0].dtype == F16
        if (precision := requested.of_nodes(x)) not in (None, "fp16", *QUANTIZED)
    }
    wide = {*at_risk, *raised, *read_by(raised)}
    stored |= widened(values, lambda x: x in wide or requested.of_nodes(x) == "fp32")
    return HalfPrecisionChoice(products | raised, stored, weights, reasons)


def widened(values: Iterable[Value], is_wide: Callable[[Value], bool]) -> dict[Value, DType]:
    """Store some float16 values in FP32, and what follows until a normalization or a product."""
    found: dict[Value, DType] = {}
    for x in (x for x in values if x.dtype == F16 and not x.is_constant):
        has_own_range = isinstance(x.op, (p.Softmax, p.Normalize, *p.PRODUCTS))
        follows = not has_own_range and any(y in found for y in x.inputs)
        computes = isinstance(x.op, _COMPUTES) or x.op == p.Cast(F16, rounds=False)
        if (computes and is_wide(x)) or (follows and (computes or isinstance(x.op, _MOVES))):
            found[x] = F32
    return found


def factors_of(product: Value) -> tuple[Value, ...]:
    """The operands that are multiplied, without an attention's masks."""
    return product.inputs[:3]


def _is_wide_weight(x: Value, settings: BuildSettings) -> bool:
    if not isinstance(x.op, p.Weight) or x.dtype != F32:
        return False
    if settings.wide_weights is None:  # Early engines have no such record.
        return overflows_fp16(x.graph.weights[x.op.name])
    return x.op.name in settings.wide_weights


def _is_only_looked_up(table: Value) -> bool:
    return table.rank == 2 and all(user.op == p.Gather(0) for user in table.users)


def read_by(products: Iterable[Value]) -> set[Value]:
    """Their factors, and whatever those are views or copies of."""
    factors = [x for product in products for x in factors_of(product)]
    moves = ancestors(factors, stop=lambda x: not isinstance(x.op, _MOVES))
    return {*factors, *(x for move in moves for x in move.inputs)}


def _used_only_as_factors(values: list[Value], products: Mapping[Value, str]) -> dict[Value, DType]:
    """The values that would be rounded anyway before anything is computed from them."""
    found: dict[Value, DType] = {}

    def rounding(user: Value, value: Value) -> DType:
        if user in products:
            return F32 if value in user.inputs[3:] else TYPES[products[user]]
        return found.get(user, F32) if isinstance(user.op, _MOVES) else F32

    for value in reversed(values):
        types = {rounding(user, value) for user in value.users}
        if value.dtype == F32 and not value.is_output and len(types) == 1 and F32 not in types:
            found[value] = types.pop()
    return found


def _moderate(values: list[Value], kept: set[Value]) -> set[Value]:
    """The results of products and normalizations, and what keeps their order of magnitude."""
    moderate: set[Value] = set()
    for value in values:
        floats = [x for x in value.inputs if is_float(x.dtype)]
        match value.op:
            case p.Normalize() | p.Softmax() | p.Weight() | p.Dequantize() | Decode():
                keeps = True
            case p.Constant():
                keeps = value.dtype == F32 and not overflows_fp16(value.graph.contents(value))
            case p.Map("sqrt") if value.is_constant:  # of a variance, which may itself be large
                keeps = True
            case p.Map(function):
                keeps = function in _KEEPS_RANGE and not _is_square(value)
                keeps &= moderate.issuperset(floats)
            case p.Pool("max") | p.Reduce("max" | "min"):
                keeps = moderate.issuperset(floats)
            case p.MatMul() | p.Conv() | p.Attention():
                keeps = value.inputs[0].dtype == F32 and not value.is_constant
            case _:
                keeps = isinstance(value.op, _MOVES) and moderate.issuperset(floats)
        keeps |= value.is_constant and bool(value.inputs) and moderate.issuperset(floats)
        if keeps and value not in kept:
            moderate.add(value)
    return moderate


def _is_square(x: Value) -> bool:
    return x.is_map("mul") and x.inputs[0] is x.inputs[1]


def _why_wide(x: Value, moderate: set[Value]) -> str:
    if _is_square(x):
        return "squares need the range"
    if isinstance(x.op, (p.Reduce, p.Pool)):
        return "sums need the range and the digits"
    if isinstance(x.op, p.Cast):
        return "masks and positions need the range and the digits"
    wide = next((y for y in x.inputs if is_float(y.dtype) and y not in moderate), None)
    if wide is None:
        return "its range is not known"
    return (
        f"it follows from {wide.name!r}, which is fp32" if wide.name else _why_wide(wide, moderate)
    )
