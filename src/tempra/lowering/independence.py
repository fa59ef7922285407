"""Prove that a model treats the samples along a free dimension independently.

Each tensor is written as the formula of one element of sample `b`, and its reads of earlier tensors
are made relative to where their own sample `b` starts. If the formula then mentions neither `b` nor
the number of samples, it is the very formula that a batch of one would compute. Whatever the proof
cannot follow counts as dependent.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tempra.graph import primitives as p
from tempra.graph.graph import Graph
from tempra.graph.serial import Accumulate, Order
from tempra.graph.value import Value
from tempra.lowering.formulas.bodies import body_of
from tempra.lowering.formulas.constants import constant_formula
from tempra.lowering.formulas.lazy import Lazy, Position, flatten, pointwise, position_in, stored_in
from tempra.lowering.fusion import MOST_PARTS
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Axis, Dim, Symbol
from tempra.symbolic.dtypes import F32


def mixing_node(graph: Graph, dimension: Symbol) -> str | None:
    """The first node that may mix the samples along the dimension, or None if none does."""
    return _IndependenceProof(dimension).obstacle(graph)


@dataclass(frozen=True)
class _SampleLayout:
    """Along `axis`, each sample has `width` positions: side by side, or else interleaved."""

    axis: int
    width: Dim
    interleaved: bool

    def position(self, sample: Dim, within: Dim, count: Dim) -> Dim:
        return within * count + sample if self.interleaved else sample * self.width + within

    def split(self, position: Dim, count: Dim) -> tuple[Dim, Dim]:
        if self.interleaved:
            return position % count, position // count
        return position // self.width, position % self.width


class _IndependenceProof:
    def __init__(self, count: Symbol) -> None:
        self.count, self.sample = count, Axis("sample", count.dim)
        self.sample_sizes: dict[Buffer, Dim] = {}
        self.formulas: dict[Value, Lazy] = {}

    def obstacle(self, graph: Graph) -> str | None:
        """A tensor that cannot be proved independent is inlined into its users, and they are tried.

        A reshape may flatten the samples, or a range number them, and a later node undo that.
        """
        blamed: dict[Value, str] = {}
        for value in graph:
            here = next((blamed[x] for x in value.inputs if x in blamed), _label(value))
            if (lazy := self.formula(value)) is None or len(lazy.parts) > MOST_PARTS:
                return here
            proved = self.proved(value, lazy)
            self.formulas[value] = proved if proved and lazy.loads else lazy
            if proved is None and value.is_output:
                return here
            if proved is None and lazy.loads:
                blamed[value] = here
        return None

    def formula(self, value: Value) -> Lazy | None:
        operands = [self.formulas[x] for x in value.inputs]
        match value.op:
            case p.Input() | p.Weight():
                return self.stored(value, next(self.layouts(value), None))
            case p.Constant():
                return constant_formula(value.op, KernelBuilder())
            case p.Attention(score):
                return None if score.variables else _reads_of_attention(value, *operands)
            case Accumulate() | Order():
                return _reads_of_rows(value, *operands)
        try:
            return body_of(value, operands)
        except KeyError:  # The operator has no formula for one element, as with a scatter.
            return None

    def proved(self, value: Value, lazy: Lazy) -> Lazy | None:
        """The value as a tensor in memory, if each of its samples is computed alone."""
        if not any(self.count in dims.variables(size) for size in value.shape):
            return self.stored(value, None) if self.reads_only_its_sample(lazy.value) else None
        for layout in self.layouts(value):
            at = position_in(p.replaced(value.shape, layout.axis, layout.width))
            index = layout.position(self.sample.dim, at[layout.axis], self.count.dim)
            if self.reads_only_its_sample(lazy[p.replaced(at, layout.axis, index)]):
                return self.stored(value, layout)
        return None

    def layouts(self, value: Value) -> Iterator[_SampleLayout]:
        axes = [n for n, size in enumerate(value.shape) if self.count in dims.variables(size)]
        if len(axes) == 1:
            size = value.shape[axes[0]]
            width = dims.substitute(size, {self.count: 1})
            if size == width * self.count.dim:
                yield from (
                    _SampleLayout(axes[0], width, interleaved) for interleaved in (False, True)
                )

    def stored(self, value: Value, layout: _SampleLayout | None) -> Lazy:
        """A new buffer that holds one whole sample after another, or is shared by them all."""
        name = f"{len(self.formulas)} {layout}"
        buffer = Buffer(Role.ACTIVATION, name, value.dtype, value.size)
        if layout is None:
            return stored_in(buffer, value.shape)
        shape = p.replaced(value.shape, layout.axis, layout.width)
        self.sample_sizes[buffer] = size = dims.product(shape)

        def element(at: Position) -> scalar.Scalar:
            sample, within = layout.split(at[layout.axis], self.count.dim)
            offset = flatten(p.replaced(at, layout.axis, within), shape)
            return scalar.load(buffer, sample * size + offset)

        return pointwise(value.shape, element)

    def reads_only_its_sample(self, element: scalar.Scalar) -> bool:
        def relative(part: scalar.Scalar) -> scalar.Scalar:
            if isinstance(part, scalar.Load) and part.buffer in self.sample_sizes:
                start = self.sample.dim * self.sample_sizes[part.buffer]
                return scalar.load(part.buffer, part.offset - start, part.mask)
            return part

        element = scalar.transform(element, relative)
        loops = (x.axis.extent for x in scalar.walk(element) if isinstance(x, scalar.Reduction))
        mentioned = element.variables.union(*map(dims.variables, loops))
        return mentioned.isdisjoint([self.count, self.sample])


def _reads_of_attention(value: Value, q: Lazy, k: Lazy, v: Lazy, *extras: Lazy) -> Lazy:
    """A formula that reads just what attention reads. Its arithmetic does not matter here."""
    scores = [extra.broadcast_to(*q.shape[:-1], k.shape[-2]) for extra in extras]

    def element(at: Position) -> scalar.Scalar:
        *batch, i, e = at

        def term(j: Dim) -> scalar.Scalar:
            dot = scalar.reduce("add", q.shape[-1], lambda d: q[*batch, i, d] * k[*batch, j, d])
            return sum((x[*batch, i, j].to(dot.dtype) for x in scores), dot * v[*batch, j, e])

        return scalar.reduce("add", k.shape[-2], term)

    return pointwise(value.shape, element)


def _reads_of_rows(value: Value, x: Lazy) -> Lazy:
    """Each element depends on its own place in its row, and on the whole of that row."""

    def element(at: Position) -> scalar.Scalar:
        row = scalar.reduce("add", x.shape[1], lambda column: x[at[0], column].to(F32))
        return row + scalar.index(at[1]).to(F32)

    return pointwise(value.shape, element)


def _label(value: Value) -> str:
    return value.nodes[0] if value.nodes else repr(value.name)
