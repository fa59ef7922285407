"""Turn a float model and the ranges of its tensors into a model with Quantize and Dequantize.

From there on it is compiled like a model that came quantized.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tempra.graph import primitives as p
from tempra.graph.graph import Graph
from tempra.graph.quantized import dequantize, quantize
from tempra.graph.value import Value
from tempra.passes.staging import Staged
from tempra.precision.formats import BYTES
from tempra.precision.operands import quantized_in
from tempra.precision.overrides import RequestedPrecisions
from tempra.program.ranges import SCALES, Range, Scaling
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F32, I8, U8, DType, computed_as, is_float, limits
from tempra.symbolic.types import TensorType

_SMALLEST_SCALE = 1e-20  # Its reciprocal must be finite.


@dataclass(frozen=True)
class Candidate:
    """A product that can be in 8 bits: of a named tensor or its view, and of unshared weights."""

    product: Value
    source: Value
    axes: Mapping[Value, int]  # each of its weights, with the axis of the output channels

    @property
    def is_smoothable(self) -> bool:
        return isinstance(self.product.op, p.MatMul) and self.source is self.product.inputs[0]


def products_of(stage: Graph) -> Iterator[Value]:
    """The products that run with every call, and not once at load."""
    return (x for x in stage if isinstance(x.op, p.PRODUCTS) and not x.is_constant)


def candidates_in(model: Staged, requested: RequestedPrecisions) -> dict[Value, Candidate | str]:
    """Each float product that is requested in 8 bits, as a layer or with the reason against."""
    uses = Counter(x.op.name for stage in model.stages for x in stage if isinstance(x.op, p.Weight))

    def verdict(product: Value) -> Candidate | str:
        found = candidate(product)
        if isinstance(found, Candidate) and any(uses[x.name] > 1 for x in found.axes):
            return "its weights are also used elsewhere"
        return found

    return {
        product: verdict(product)
        for stage in model.stages
        for product in products_of(stage)
        if requested.of(product) in BYTES and product.inputs[0].dtype.itemsize > 1
        if is_float(product.dtype) and not quantized_in(product)
    }


def candidate(product: Value) -> Candidate | str:
    """The layer that a product would be in 8 bits, or else why it cannot."""
    if isinstance(product.op, p.Attention):
        return "attention is not quantized"
    source, weights = product.inputs
    if computed_as(product.dtype) != F32 or source.dtype.itemsize == 1 or 0 in weights.shape:
        return "it is not a product of floats"
    if isinstance(product.op, p.Conv):
        axes = _weights_behind(weights, 0) if isinstance(weights.op, p.Weight) else None
    else:
        axes = _weights_behind(weights, 1) if weights.rank == 2 else None
    if not axes:
        return "its second operand is not a plain weight that only it uses"
    while not source.name and isinstance(source.op, p.VIEWS):
        (source,) = source.inputs
    return Candidate(product, source, axes) if source.name else "its input has no name"


def _weights_behind(x: Value, axis: int) -> dict[Value, int] | None:
    """The weights that `x` is made of, each with its axis that becomes `axis`."""
    if len(x.users) > 1 or x.is_output:
        return None
    match x.op:
        case p.Weight(name=name) if name not in x.graph.pinned:
            return {x: axis}
        case p.Transpose(perm):
            return _weights_behind(x.inputs[0], perm[axis])
        case p.Concat() if x.op.axis == axis:
            parts = [_weights_behind(part, axis) or {} for part in x.inputs]
            return {w: a for part in parts for w, a in part.items()} if all(parts) else None
    return None


def skip_connections(graph: Graph, products: Collection[Value]) -> Iterator[tuple[Value, Value]]:
    """Each Add after a quantized convolution, with its other operand: the skip connection."""
    position = {value: place for place, value in enumerate(graph)}

    def follows_convolution(x: Value) -> bool:
        varying = [y for y in x.inputs if not y.is_constant]
        if isinstance(x.op, p.POINTWISE) and len(varying) == 1:
            return follows_convolution(varying[0])
        return x in products and isinstance(x.op, p.Conv)

    for value in position:
        if value.is_map("add") and all(x.shape == value.shape for x in value.inputs):
            earlier, later = sorted(value.inputs, key=position.__getitem__)
            if earlier.name and not earlier.is_constant and follows_convolution(later):
                yield value, earlier


def never_negative(x: Value) -> bool:
    match x.op:
        case p.Map("sigmoid" | "abs" | "exp") | p.Softmax():
            return True
        case p.Map("max"):
            return any(y.number is not None and y.number >= 0 for y in x.inputs)
        case p.Map("min") | p.Pool() | p.Concat() | p.Reshape() | p.Transpose() | p.Slice():
            return all(map(never_negative, x.inputs))
    return x.number is not None and x.number >= 0


@dataclass(frozen=True)
class Quantizer:
    """Inserts Q/DQ around each layer that the target multiplies in 8 bits.

    Any other weight that is stored in 8 bits is dequantized, and its product stays in floats.
    """

    ranges: Mapping[str, Range]
    scalings: Mapping[str, Scaling]
    byte_types: Collection[DType]  # that the target multiplies in

    def apply(self, graph: Graph) -> None:
        products = (x for x in graph if isinstance(x.op, p.PRODUCTS))
        found = [c for c in map(candidate, products) if isinstance(c, Candidate)]
        layers = {c.product: dtype for c in found if (dtype := self._type_of(c)) is not None}
        in_integers = [product for product, dtype in layers.items() if dtype == I8]
        skips = [(x, x.inputs.index(skip)) for x, skip in skip_connections(graph, in_integers)]
        for total, side in skips:
            if (skip := total.inputs[side]).name in self.ranges:
                with graph.crediting(()):
                    rounded = self._symmetric(skip, skip, I8)
                first, second = (rounded if x is skip else x for x in total.inputs)
                with graph.crediting(total.nodes):
                    graph.replace(total, first + second)
        for product, dtype in layers.items():
            layer = candidate(product)  # Its input may have been replaced by now.
            assert isinstance(layer, Candidate)
            graph.replace(product, self._quantized(layer, dtype))
        for value in graph:
            is_scaled = isinstance(value.op, p.Weight) and value.op.name in self.scalings
            if is_scaled and value.dtype.itemsize > 1:
                graph.replace(value, self._unsmoothed(value))

    def _type_of(self, layer: Candidate) -> DType | None:
        names = [_name(weight) for weight in layer.axes]
        if layer.source.name not in self.ranges or not self.scalings.keys() >= set(names):
            return None
        tensors = {self.scalings[name].tensor for name in names}
        dtype, *others = {layer.product.graph.weights[name].dtype for name in names}
        fits = tensors == {layer.source.name if layer.is_smoothable else ""} and not others
        return dtype if fits and dtype in self.byte_types else None

    def _quantized(self, layer: Candidate, dtype: DType) -> Value:
        (x, weights), graph = layer.product.inputs, layer.product.graph

        def stored(w: Value) -> Value:
            return (
                self._dequantized(w)
                if w in layer.axes
                else graph.apply(w.op, *map(stored, w.inputs))
            )

        with graph.crediting(()):
            if layer.is_smoothable:
                x = self._smoothed(x, dtype)
            else:
                x = self._symmetric(x, layer.source, dtype)
            weights = stored(weights)
        with graph.crediting(layer.product.nodes):
            return x.apply(layer.product.op, weights)

    def _symmetric(self, x: Value, source: Value, dtype: DType) -> Value:
        """Q/DQ with a zero point of 0, so that a convolution's padding needs no copy."""
        range_ = self.ranges[source.name]
        dtype = U8 if dtype == I8 and (range_.low >= 0 or never_negative(source)) else dtype
        return _round_trip(x, range_.peak / limits(dtype)[1], 0, dtype)

    def _smoothed(self, x: Value, dtype: DType) -> Value:
        """Q/DQ of a matrix product's input, with its outlier channels divided as in SmoothQuant."""
        range_ = self.ranges[x.name]
        low, high = 0 if never_negative(x) else min(range_.low, 0), max(range_.high, 0)
        if range_.outliers:
            x = x * x.graph.constant(1 / range_.divisors(dims.typical(x.shape[-1])), x.dtype)
        if dtype != I8 or 0.8 * high < -low < 1.25 * high:
            return _round_trip(x, max(high, -low) / limits(dtype)[1], 0, dtype)
        # An even zero point can be added before rounding.
        zero = 2 * int(np.ceil(127 * low / (low - high))) if low else 0
        return _round_trip(x, max(high / (255 - zero), -low / max(zero, 1)), zero, U8)

    def _dequantized(self, weight: Value) -> Value:
        graph, name = weight.graph, _name(weight)
        q, scales = stored_weight(graph, name), stored_weight(graph, name + SCALES)
        return dequantize(q, scales).cast(weight.dtype)

    def _unsmoothed(self, weight: Value) -> Value:
        scaling, restored = self.scalings[_name(weight)], self._dequantized(weight)
        if not scaling.tensor or not (range_ := self.ranges[scaling.tensor]).outliers:
            return restored
        factors = scaling.factors(tuple(map(dims.typical, weight.shape)), range_)
        return restored / weight.graph.constant(factors, weight.dtype)


def stored_weight(graph: Graph, name: str) -> Value:
    """In the type and the shape that the engine stores it in."""
    array = graph.weights[name]
    return graph.apply(p.Weight(TensorType(array.dtype, array.shape), name))


def _name(weight: Value) -> str:
    assert isinstance(weight.op, p.Weight)
    return weight.op.name


def _round_trip(x: Value, scale: float, zero: int, dtype: DType) -> Value:
    step, origin = x.graph.constant(max(scale, _SMALLEST_SCALE), F32), x.graph.constant(zero, dtype)
    return dequantize(quantize(x, step, origin), step, origin).cast(x.dtype)
