"""Give a product a layout that it can write quickly, where its users ask for one that it cannot."""

from __future__ import annotations

from dataclasses import replace

from tempra.lowering.formulas.lazy import stored_in, strides_of
from tempra.lowering.kernel_graph import KernelBuilder, KernelGraph
from tempra.lowering.kernels import ConvKernel, Kernel, LoopKernel, ProductKernel, Store
from tempra.scheduling.context import PassContext
from tempra.symbolic import dims

_MOST_PLANAR_TAPS = 9  # Each tap of a plane needs a mask, so a larger window is worth transposing.


def stays_in_planes(kernel: Kernel) -> bool:
    """Whether it is a small depthwise convolution from planes to planes."""
    if not isinstance(kernel, ConvKernel) or not kernel.is_depthwise:
        return False
    width, taps = len(kernel.x.shape) - 2, dims.product(kernel.weights.shape[1:])
    is_planar = kernel.x.stride(width) == kernel.result.stride(width) == 1
    return is_planar and dims.at_most(taps, _MOST_PLANAR_TAPS)


def choose_layouts(graph: KernelGraph, context: PassContext) -> KernelGraph:
    """A product that would scatter each row over many cache lines is transposed afterwards."""
    most = context.constraints.scattered_columns

    def rewrite(kernel: Kernel, builder: KernelBuilder) -> None:
        result = kernel.result
        if (
            most is None
            or not isinstance(kernel, ProductKernel)
            or dims.at_most(result.shape[-1], most)
            or result.stride(len(result.shape) - 1) == 1
            or stays_in_planes(kernel)
        ):
            builder.add(kernel)
            return
        size = dims.product(result.shape)
        buffer = builder.buffer(result.buffer.dtype, size, constant=kernel.runs_at_load)
        dense = Store.strided(buffer, strides_of(result.shape), result.values)
        copied = replace(stored_in(buffer, result.shape), nodes=result.values.nodes)
        builder.add(replace(kernel, result=dense))
        builder.add(LoopKernel(replace(result, values=copied)))

    return graph.rewritten(context.buffers, rewrite)
