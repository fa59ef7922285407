"""Rules that bring an encoded weight whole to its product, or to the lookup of its rows.

Whatever lies between a `Decode` and its user would be computed at load, and stored in floats.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tempra.graph import primitives as p
from tempra.graph.encoded import Decode, Encoding, side_by_side
from tempra.graph.graph import Graph
from tempra.graph.quantized import dequantize
from tempra.graph.value import Value
from tempra.passes.rewrite import Outcome, rule
from tempra.precision.formats import QUANTIZED
from tempra.precision.operands import is_float_cast, quantized_in, quantized_parts
from tempra.precision.overrides import OVERRIDDEN
from tempra.program.settings import Layer
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F32, computed_as


@rule(p.MatMul)
def keep_weights_encoded(value: Value) -> Outcome:
    """Transposing, joining or casting decoded weights is decoding their parts, so changed."""
    x, weights = value.inputs
    if isinstance(weights.op, Decode) or computed_as(value.dtype) != F32 or quantized_in(value):
        return None
    encoding = _encoding_of(weights, is_transposed=False)
    return x @ encoding.decoded(weights.dtype) if encoding and encoding.can_be_packed else None


@rule(p.Gather)
def keep_tables_encoded(value: Value) -> Outcome:
    """Rows of a dequantized table are picked first, and then dequantized."""
    table, *indices = value.inputs
    if value.op != p.Gather(0) or len(indices) > 1 or value.is_constant or not table.is_constant:
        return None
    if (encoding := _encoding_of(table, is_transposed=True)) and encoding.can_be_packed:
        return encoding.decoded().gather(1, *indices).moved(0, -1).cast(value.dtype)
    if not (parts := quantized_parts(table)):
        return None
    q, scale, zero = (
        x.gather(0, *indices) if x is parts.q or x.shape[0] != 1 else x.without([0]) for x in parts
    )
    return dequantize(q, scale, zero).cast(value.dtype)


def keep_activations_in_floats(graph: Graph, layers: Mapping[str, Layer]) -> None:
    """An override of a product's precision takes back the model's leave to round its input."""
    overridden = {
        node
        for node, layer in layers.items()
        if layer.reason.startswith(OVERRIDDEN) and layer.precision not in QUANTIZED
    }
    for value in graph:
        if isinstance(value.op, p.MatMul) and not overridden.isdisjoint(value.nodes):
            x, weights = value.inputs
            if isinstance(weights.op, Decode) and weights.op.format.int8_activations:
                exact = replace(weights.op.format, int8_activations=False)
                with graph.crediting(value.nodes):
                    graph.replace(value, x @ Encoding(exact, *weights.inputs).decoded(x.dtype))


def _encoding_of(x: Value, *, is_transposed: bool) -> Encoding | None:
    """That of a constant matrix, or of its transpose, if its blocks run down the columns."""
    if x.rank != 2 or not x.is_constant:
        return None
    match x.op:
        case Decode(format):
            return None if is_transposed else Encoding(format, *x.inputs)
        case p.Transpose():
            return _encoding_of(x.inputs[0], is_transposed=not is_transposed)
        case p.Cast() if is_float_cast(x):
            return _encoding_of(x.inputs[0], is_transposed=is_transposed)
        case p.Concat(axis) if axis == (0 if is_transposed else 1):
            pieces = [y for z in x.inputs if (y := _encoding_of(z, is_transposed=is_transposed))]
            return side_by_side(pieces) if len(pieces) == len(x.inputs) else None
    if not (parts := quantized_parts(x)):
        return None
    q, scale, zero = (y if is_transposed else y.swap_last() for y in parts)
    if scale.shape[1] != 1 or zero.shape[1] != 1 or q.size == 0:
        return None
    return Encoding.of_numbers(q, dims.typical(q.shape[1]), scale, zero)
