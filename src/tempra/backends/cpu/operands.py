"""Putting the operands of products where the kernels want them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tempra.backends.cpu.kernels.tiles import Depth, Left
from tempra.backends.cpu.llvm.emitter import Write
from tempra.backends.cpu.llvm.multipliers import FLOATS, Multiplier
from tempra.backends.cpu.llvm.routine import Task
from tempra.lowering.formulas.lazy import Lazy, Position, pointwise
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import ProductKernel, Store
from tempra.scheduling import staging
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim, Symbol
from tempra.symbolic.dtypes import I32, U8, DType
from tempra.symbolic.scalar import Scalar


@dataclass(frozen=True)
class MatrixProduct(Task):
    """A product of left[b, m, *k] and `right`, whose layout is up to each template."""

    kind = "matmul"

    left: Lazy
    right: Lazy

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return self.left, self.right

    @property
    def multiplications(self) -> Dim:
        return dims.product([*self.result.shape, *self.left.shape[2:]])


def packed(
    builder: KernelBuilder, right: Lazy, columns: int, multiplier: Multiplier = FLOATS
) -> Lazy:
    """right[..., k, n] in panels of that many columns, in the groups that the multiplier takes."""
    return staging.packed(builder, right, columns, multiplier.group, multiplier.right)


def as_left(x: Lazy, multiplier: Multiplier) -> Lazy:
    """VNNI takes unsigned bytes on the left and sdot signed ones, so the others move by 128."""
    if not _shift(x.value.dtype, multiplier):
        return x
    moved = scalar.apply("xor", x.value.to(U8), 128).to(multiplier.left)
    return replace(x, value=moved, dtype=multiplier.left)


def _shift(dtype: DType, multiplier: Multiplier) -> int:
    if multiplier.left.itemsize > 1 or dtype == multiplier.left:
        return 0
    return 128 if multiplier.left == U8 else -128


def with_sign_restored(
    builder: KernelBuilder,
    kernel: ProductKernel,
    result: Store,
    right: Lazy,
    multiplier: Multiplier,
) -> Store:
    """Take back from result[b, m, n] what `as_left` added to its sum with right[b, k, n]."""
    if not (shift := _shift(kernel.precision, multiplier)):
        return result
    right, (count, depth, columns) = staging.without_reductions(builder, right), right.shape

    def excess(at: Position) -> Scalar:
        return scalar.reduce("add", depth, lambda k: right[at[0], k, at[2]].to(I32)) * shift

    stored = builder.store(pointwise((count, 1, columns), excess)).broadcast_to(*result.shape)
    return result.replacing({kernel.total: kernel.total - stored.value})


def start_of(view: Lazy, position: Sequence[Dim]) -> tuple[Buffer, Dim]:
    """Where an element of a view lies. Axes beyond the position are at zero."""
    load = view[[*position, *[0] * (len(view.shape) - len(position))]]
    load = load.operands[0] if isinstance(load, scalar.Apply) else load  # a widened bfloat16
    assert isinstance(load, scalar.Load), load
    return load.buffer, load.offset


def depth_loops(view: Lazy, multiplier: Multiplier = FLOATS) -> Depth | None:
    """The fewest loops along the depth of view[b, row, *depth], if it can be read in place."""
    if view.access is None or view.access.dtype != multiplier.left:
        return None
    loops: list[tuple[Dim, Dim]] = []
    for axis, extent in list(enumerate(view.shape))[2:]:
        stride = view.stride(axis)
        if stride is None or not all(isinstance(v, Symbol) for v in dims.variables(stride)):
            return None
        if loops and loops[-1][1] == extent * stride:
            extent *= loops.pop()[0]
        if extent != 1:
            loops.append((extent, stride))
    *outer, (extent, stride) = loops or [(1, 1)]
    group = multiplier.group
    if group > 1 and (stride != 1 or extent % group != 0):
        return None
    return (*outer, (extent // group, stride * group))


def rows_in_place(view: Lazy, batch: Dim, first: Dim, multiplier: Multiplier = FLOATS) -> Left:
    depth = depth_loops(view, multiplier)
    assert depth is not None
    buffer, _ = start_of(view, ())
    return Left(buffer, lambda row: start_of(view, (batch, first + row))[1], depth)


def finished(result: Store, position: Sequence[Dim], total: Scalar) -> Write:
    """What to store for a sum of products, after the epilogue."""
    offset, value = result.at(position)
    return result.buffer, offset, scalar.replace(value, {scalar.Argument(total.dtype, 0): total})
