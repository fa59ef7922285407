"""Pack encoded weights at load, in the layout that a back end's kernels decode them from."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from tempra.graph import primitives as p
from tempra.graph.encoded import Decode, Encoding
from tempra.graph.value import Value
from tempra.lowering.formulas.encoded import CodeLayout, EncodedWeight, Panels
from tempra.lowering.formulas.lazy import Lazy, position_in
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I32, U8
from tempra.symbolic.scalar import Scalar, apply


def stays_encoded(value: Value) -> bool:
    """Whether it is an encoded weight that a product multiplies by, or a table of lookups."""
    if not isinstance(value.op, Decode) or value.is_output:
        return False
    is_read_encoded = (
        (isinstance(user.op, p.MatMul) and user.inputs[1] is value) or isinstance(user.op, p.Gather)
        for user in value.users
    )
    return Encoding(value.op.format, *value.inputs).can_be_packed and any(is_read_encoded)


def encoded_weight(
    value: Value, parts: Sequence[Lazy], builder: KernelBuilder, layout: CodeLayout | None
) -> EncodedWeight:
    """Packing as early as this lets a table and a tied product read one copy."""
    assert isinstance(value.op, Decode)
    codes, scales, zeros, offsets = parts
    codes = replace(codes, nodes=tuple(dict.fromkeys([*codes.nodes, *value.nodes])))
    weight = EncodedWeight(value.op.format, codes, scales, zeros, offsets, value.dtype)
    return packed_weight(builder, weight, layout) if layout else weight


def packed_weight(
    builder: KernelBuilder, weight: EncodedWeight, layout: CodeLayout
) -> EncodedWeight:
    """The same weight with `panels` in that layout, which all its formulas then read."""
    if weight.panels and weight.panels.layout == layout:
        return weight
    words = builder.dense(_words(weight, layout), I32)
    parameters = [_in_panels(builder, x, layout.columns) for x in weight.parameters]

    def read_back(original: Lazy, panels: Lazy) -> Lazy:
        block, n = position_in(original.shape)
        return replace(original, value=panels[n // layout.columns, block, n % layout.columns])

    bits, (k, n) = weight.format.bits, position_in(weight.codes.shape)
    number, member = layout.place_of(k, weight.format.per_word)
    word = words[n // layout.columns, number, n % layout.columns]
    shift = scalar.index(layout.shift(member, bits)).to(I32)
    code = apply("and", apply("shr", word, shift), 2**bits - 1).to(U8)
    scales, zeros, offsets = map(read_back, weight.parameters, parameters)
    return EncodedWeight(
        weight.format,
        replace(weight.codes, value=code),
        scales,
        zeros,
        offsets,
        weight.dtype,
        Panels(layout, words, *parameters),
    )


def _words(weight: EncodedWeight, layout: CodeLayout) -> Lazy:
    (depth, columns), format = weight.codes.shape, weight.format
    padded: Dim = dims.ceildiv(depth, layout.depth) * layout.depth
    shape = (dims.ceildiv(columns, layout.columns), padded // format.per_word, layout.columns)
    panel, word, column = position_in(shape)

    def member(number: int) -> Scalar:
        at = (layout.depth_of(word, number, format.per_word), panel * layout.columns + column)
        shift = dims.typical(layout.shift(number, format.bits))
        return apply("shl", weight.codes.at_or(at, 0).to(I32), shift)

    value = functools.reduce(functools.partial(apply, "or"), map(member, range(format.per_word)))
    return Lazy(shape, value, I32, weight.codes.nodes)


def _in_panels(builder: KernelBuilder, parameter: Lazy, columns: int) -> Lazy:
    blocks, total = parameter.shape
    shape = (dims.ceildiv(total, columns), blocks, columns)
    if scalar.known(parameter.value) is not None:
        return replace(parameter, shape=shape)
    panel, block, column = position_in(shape)
    value = parameter.at_or([block, panel * columns + column], 0)
    return builder.dense(replace(parameter, shape=shape, value=value), parameter.dtype)
