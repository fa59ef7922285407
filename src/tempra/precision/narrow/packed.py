"""Weights that an engine stores with several codes to a byte.

They are the model's own tensors of 2 or 4 bits, and the float matrices that `int4` quantizes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tempra.graph import primitives as p
from tempra.graph.encoded import CodeFormat, Encoding, unpacked
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.passes.staging import Staged
from tempra.precision.formats import INT4
from tempra.precision.overrides import RequestedPrecisions
from tempra.precision.quantizer import products_of, stored_weight
from tempra.precision.weights import INT4_BLOCK, INT4_ZERO, bits_of, overflows_fp16, underflows_fp16
from tempra.program.ranges import SCALES, Packing
from tempra.program.settings import BuildSettings, Layer
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F32, Array, computed_as, named

_Use = tuple[Value, int | None]  # a user, with the axis of its output channels or its table's rows


def with_packings(model: Staged, settings: BuildSettings) -> BuildSettings:
    """The settings, with the weights to pack, and with each product that was asked for in int4."""
    requested, pinned = RequestedPrecisions.of_build(settings), model.whole.pinned
    uses: dict[str, list[_Use]] = {}
    packings = {}
    for x in (x for stage in model.stages for x in stage):
        if isinstance(x.op, p.Weight) and x.op.name not in pinned:
            uses.setdefault(x.op.name, []).extend(_uses(x, tuple(range(x.rank))))
            if bits_of(x.dtype) in (2, 4):
                packings[x.op.name] = Packing(x.dtype.name, tuple(map(dims.typical, x.shape)))

    reasons: dict[Value, str] = {}
    for name, users in uses.items():
        products = [x for x, axis in users if isinstance(x.op, p.MatMul) and axis is not None]
        if any(requested.of(x) == INT4 for x in products):
            axes = {axis for _, axis in users}
            weight, axis = products[0].graph.weights[name], users[0][1]
            if axis is None or len(axes) > 1 or {*map(requested.of, products)} != {INT4}:
                reason = "its weights are also used elsewhere"
            elif not (reason := _why_not_int4(weight, axis)):
                packings[name] = Packing("uint4", weight.shape, axis)
            reasons |= {x: reasons.get(x) or reason for x in products}

    layers = dict(settings.layers)
    for product in (x for stage in model.stages for x in products_of(stage)):
        if requested.of(product) == INT4:
            reason = reasons.get(product, "it is no matrix product with a plain weight")
            if reason:
                layers |= dict.fromkeys(product.nodes, Layer(requested.otherwise, reason))
            else:
                layers = dict.fromkeys(product.nodes, Layer(INT4)) | layers
    return replace(settings, layers=layers, packings=packings)


def _why_not_int4(weight: Array, axis: int) -> str:
    if weight.shape[1 - axis] < INT4_BLOCK or weight.size == 0:
        return f"its sums are shorter than a block of {INT4_BLOCK}"
    if overflows_fp16(weight) or underflows_fp16(weight):
        return "the scales of its weights would not fit fp16"
    return ""


def _uses(x: Value, axes: tuple[int, ...]) -> Iterator[_Use]:
    """What reads a weight through `x`, whose axes are those `axes` of the weight."""
    if x.is_output or x.rank != 2 or computed_as(x.dtype) != F32 or x.dtype.itemsize == 1:
        yield x, None
        return
    for user in dict.fromkeys(x.users):
        match user.op:
            case p.Transpose():
                yield from _uses(user, axes[::-1])
            case p.Concat(axis=1):  # These are merged projections.
                yield from ((y, a if a == axes[1] else None) for y, a in _uses(user, axes))
            case p.MatMul() if user.inputs[1] is x and not user.is_constant:
                yield user, axes[1]
            case p.Gather(axis=0) if len(user.inputs) == 2 and not user.is_constant:
                yield user, axes[0]
            case _:
                yield user, None


def read_packed_weights(graph: Graph, packings: Mapping[str, Packing]) -> None:
    """Replace each weight that is stored packed by what its bytes stand for."""
    for value in graph:
        if isinstance(value.op, p.Weight) and (packing := packings.get(value.op.name)):
            with graph.crediting(()):
                graph.replace(value, _restored(value, value.op.name, packing))


def _restored(weight: Value, name: str, packing: Packing) -> Value:
    graph, dtype = weight.graph, named(packing.type)
    codes = unpacked(stored_weight(graph, name), bits_of(dtype), weight.size).reshape(*weight.shape)
    if packing.axis is None:
        return codes.apply(p.Reinterpret(dtype))
    format = CodeFormat(4, INT4_BLOCK, int8_activations=True)
    rows, scales = codes.moved(packing.axis, 0), stored_weight(graph, name + SCALES)
    decoded = Encoding.of_rows(format, rows, scales, INT4_ZERO).decoded()
    return decoded.moved(1, packing.axis).cast(weight.dtype)
