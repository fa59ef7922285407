"""Put the operands of products where their templates want them. Both back ends use these copies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tempra.lowering.formulas.lazy import Lazy, position_in
from tempra.lowering.kernel_graph import KernelBuilder, KernelGraph
from tempra.lowering.kernels import ConvKernel, Kernel, MatmulKernel
from tempra.scheduling.context import PassContext
from tempra.symbolic import dims
from tempra.symbolic.dims import Shape
from tempra.symbolic.dtypes import DType


def stage_operands(graph: KernelGraph, context: PassContext) -> KernelGraph:
    """Give each kernel a template, with the copies and the packed weights that it needs."""
    return graph.rewritten(context.buffers, context.templates.stage)


def store_costly_operands(graph: KernelGraph, context: PassContext) -> KernelGraph:
    """Store the left operands that products would compute again for each tile of columns.

    Staging would store them too. Doing it first lets later passes see them as kernels.
    """
    most = context.constraints.prologue_cost

    def rewrite(kernel: Kernel, builder: KernelBuilder) -> None:
        if most is not None and isinstance(kernel, MatmulKernel):
            is_costly = kernel.a.cost > most or kernel.a.reductions
            a = builder.store(kernel.a, range(3), kernel.precision) if is_costly else kernel.a
            kernel = replace(kernel, a=a)
        builder.add(kernel)

    return graph.rewritten(context.buffers, rewrite)


def without_reductions(builder: KernelBuilder, lazy: Lazy) -> Lazy:
    """A formula that is cheap to read in any order."""
    return builder.store(lazy) if lazy.reductions else lazy


def packed(builder: KernelBuilder, right: Lazy, columns: int, group: int, dtype: DType) -> Lazy:
    """right[..., k, n] as [..., panel, k // group, column * group + k % group], padded with zeros.

    A panel has that many `columns`, and each column's elements lie together a `group` at a time.
    """
    right = without_reductions(builder, right)
    *batch, depth, total = right.shape
    shape = (*batch, dims.ceildiv(total, columns), dims.ceildiv(depth, group), columns, group)
    *at, panel, k, column, member = position_in(shape)
    value = right.at_or([*at, k * group + member, panel * columns + column], 0)
    panels = replace(right, shape=shape, value=value).reshaped(*shape[:-2], columns * group)
    return builder.dense(panels, dtype)


def with_padding(conv: ConvKernel, least: Shape = ()) -> ConvKernel:
    """The same convolution of an image that has the padding in it, so that no window needs a mask.

    `least` has lower limits for the image's last sizes, which more zeros fill.
    """
    windows = conv.windows
    space = (dims.maximum(window.reach + window.before, 0) for window in windows)
    shape = [conv.x.shape[0], *space, conv.x.shape[-1]]
    shape[len(shape) - len(least) :] = least
    x = conv.x.padded((0, *(window.before for window in windows), 0), tuple(shape))
    return replace(conv, x=x, windows=tuple(replace(window, before=0) for window in windows))


def with_stored_image(
    builder: KernelBuilder, conv: ConvKernel, dtype: DType, order: Sequence[int] = ()
) -> ConvKernel:
    """The same convolution of a copy of its image, by default with channels last."""
    return replace(conv, x=builder.store(conv.x, order or range(len(conv.x.shape)), dtype))
