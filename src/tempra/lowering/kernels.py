"""What a back end is asked to compile: a loop nest, or one of three tiled products.

The operands of a product are formulas. Usually they are views of buffers, but the back end
decides whether to read them in place, store them in a layout of its own, or compute them inside
its template. Epilogues and scores never hold reductions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from tempra.graph.primitives import Window
from tempra.lowering.formulas.encoded import EncodedWeight, Panels
from tempra.lowering.formulas.lazy import Lazy, offset_of, position_in
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.dtypes import F32, I8, I32, I64, U8, DType
from tempra.symbolic.scalar import Scalar

TOTAL = scalar.Argument(F32, 0)  # in an epilogue or a score, the sum of products


@dataclass(frozen=True)
class OverflowCheck:
    """The fault to report when a finite value becomes infinite as it is rounded to float16."""

    fault: scalar.Fault
    allows_minus_infinity: bool = False


@dataclass(frozen=True)
class Store:
    """buffer[offset] = value, at each position of a shape. No two positions share an offset."""

    buffer: Buffer
    offsets: Lazy
    values: Lazy
    overflow: OverflowCheck | None = None

    @staticmethod
    def strided(buffer: Buffer, strides: Shape, values: Lazy, start: Dim = 0) -> Store:
        offset = scalar.index(start + offset_of(position_in(values.shape), strides))
        return Store(buffer, Lazy(values.shape, offset, I64), values)

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def offset(self) -> Dim:
        """In terms of the axes of `values`."""
        return self.at(position_in(self.shape))[0]

    def at(self, position: Sequence[Dim]) -> tuple[Dim, Scalar]:
        """The offset and the value, already of the buffer's type."""
        offset = self.offsets[position]
        assert isinstance(offset, scalar.Index)
        return offset.dim, self.values[position].to(self.buffer.dtype)

    def stride(self, axis: int) -> Dim | None:
        return dims.stride(self.offset, self.values.axes[axis])

    def viewed(self, view: Callable[[Lazy], Lazy]) -> Store:
        """The same work over another shape: `view` reshapes or transposes."""
        return replace(self, offsets=view(self.offsets), values=view(self.values))

    def replacing(self, parts: Mapping[Scalar, Scalar]) -> Store:
        """The same store, with other expressions for some parts of its formula."""
        value = scalar.replace(self.values.value, parts)
        return replace(self, values=replace(self.values, value=value))


@dataclass(frozen=True)
class Kernel:
    """One launch. All its results have one shape, and are computed together at each position."""

    # Whether it changes some elements of a buffer that an earlier kernel has filled.
    is_update: ClassVar[bool] = False

    result: Store
    other_results: tuple[Store, ...] = field(default=(), kw_only=True)
    # It runs at the sizes where this is not 0. At the others, other kernels give its results.
    when: Dim = field(default=1, kw_only=True)

    @property
    def results(self) -> tuple[Store, ...]:
        return self.result, *self.other_results

    @property
    def operands(self) -> tuple[Lazy, ...]:
        """The formulas that it evaluates, besides those of its results."""
        return ()

    @property
    def formulas(self) -> tuple[Lazy, ...]:
        return *self.operands, *(store.values for store in self.results)

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(load.buffer for x in self.formulas for load in x.loads))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(store.buffer for store in self.results))

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node for formula in self.formulas for node in formula.nodes))

    def with_results(self, stores: Sequence[Store]) -> Self:
        return replace(self, result=stores[0], other_results=tuple(stores[1:]))

    def mapped(
        self, formula: Callable[[Lazy], Lazy], store: Callable[[Store], Store] = lambda x: x
    ) -> Self:
        """The same kernel, with each of its formulas and stores passed through a function."""

        def visit(item: Any) -> Any:
            if isinstance(item, Lazy):
                return formula(item)
            if isinstance(item, Store):
                return store(replace(item, values=formula(item.values)))
            if isinstance(item, (Kernel, KeyRanges, EncodedWeight, Panels)):
                return replace(item, **{f.name: visit(getattr(item, f.name)) for f in fields(item)})
            return tuple(map(visit, item)) if type(item) is tuple else item

        kernel: Self = visit(self)
        return kernel

    @property
    def multiplications(self) -> Dim:
        """In a product, how many terms all of its sums have."""
        return 0

    @property
    def arithmetic(self) -> str:
        """The name of the type that it multiplies in."""
        return self.result.values.value.dtype.name

    @property
    def runs_at_load(self) -> bool:
        return self.result.buffer.is_constant


@dataclass(frozen=True)
class LoopKernel(Kernel):
    """Pointwise work, views, gathers and reductions: the result's formula is all there is."""


@dataclass(frozen=True)
class ProductKernel(Kernel):
    """Integers are summed exactly, in int32. All floats are summed in float32."""

    precision: DType = field(default=F32, kw_only=True)  # of the first operand
    tf32: bool = field(default=False, kw_only=True)  # whether float32 operands may be rounded

    @property
    def arithmetic(self) -> str:
        return "tf32" if self.tf32 else self.right_type.name

    @property
    def is_integer(self) -> bool:
        return self.precision in (I8, U8)

    @property
    def right_type(self) -> DType:
        return I8 if self.is_integer else self.precision

    @property
    def total(self) -> Scalar:
        """What stands for the sum in its epilogue."""
        return scalar.Argument(I32, 0) if self.is_integer else TOTAL


@dataclass(frozen=True)
class MatmulKernel(ProductKernel):
    """result[b, m, n] = epilogue(sum(a[b, m, k] * b[b, k, n] for k)).

    With several `gates`, the columns of `b` are that many equal slices, and the epilogue combines
    the n-th sum of each. Argument g then stands for the sum in slice g.

    If `b` is an `encoded` weight, it is the formula that decodes it. A template may read either.
    """

    a: Lazy
    b: Lazy
    gates: int = field(default=1, kw_only=True)
    encoded: EncodedWeight | None = field(default=None, kw_only=True)

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return self.a, self.b

    @property
    def multiplications(self) -> Dim:
        return dims.product([*self.a.shape, self.b.shape[-1]])


@dataclass(frozen=True)
class ConvKernel(ProductKernel):
    """result[n, *pixel, k] = epilogue(sum(x[n, *source, c] * weights[k, *tap, c] for tap, c)).

    Channels come last, and `c` runs over the group of filter `k`. There may be any number of
    spatial axes. The shape of the weights is static.
    """

    x: Lazy
    weights: Lazy
    windows: tuple[Window, ...]
    groups: int

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return self.x, self.weights

    @property
    def multiplications(self) -> Dim:
        return dims.product([*self.result.shape, *self.weights.shape[1:]])

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weights.shape[0] == self.groups == self.x.shape[-1]


@dataclass(frozen=True)
class KeyRanges:
    """For each query [b, i], the keys that its mask leaves. Each bound is an int32."""

    start: Lazy  # the first key that counts
    stop: Lazy  # one past the last key that counts
    clear: Lazy  # before this key, the mask changes nothing
    unmasked: Lazy  # the scores of the keys before `clear`

    @property
    def bounds(self) -> tuple[Lazy, ...]:
        return self.start, self.stop, self.clear


@dataclass(frozen=True)
class AttentionKernel(ProductKernel):
    """result[b, i, e] = epilogue(sum(softmax(scores[b, i, :])[j] * v[b, j, e] for j)).

    In `scores[b, i, j]`, TOTAL is sum(q[b, i, d] * k[b, j, d] for d). Head sizes are static.
    Scores may be -inf, or as low as the lowest float32. A row of -inf alone gives NaN, as softmax
    does, or zeros with `zero_if_masked`. With `zero_if_undefined`, so does a row that has a NaN.
    """

    q: Lazy
    k: Lazy
    v: Lazy
    scores: Lazy
    zero_if_undefined: bool
    zero_if_masked: bool
    ranges: KeyRanges | None = None

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return self.q, self.k, self.v, self.scores, *(self.ranges.bounds if self.ranges else ())

    @property
    def multiplications(self) -> Dim:
        return dims.product(self.scores.shape) * (self.q.shape[-1] + self.v.shape[-1])
