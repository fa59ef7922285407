"""For a product of many rows, decode its narrow weights once, into memory that it soon gives back.

Decoding them inside the product would repeat that work for each tile of rows, and keep TMA from
moving them.
"""

from __future__ import annotations

from dataclasses import replace

from tempra.lowering.formulas.lazy import stored_in, strides_of
from tempra.lowering.kernel_graph import KernelBuilder, KernelGraph
from tempra.lowering.kernels import Kernel, LoopKernel, MatmulKernel, Store
from tempra.scheduling.context import PassContext
from tempra.symbolic import dims

# A decoded matrix may take this share of the weights' memory, or this many bytes.
MOST_SHARE, FREE_BYTES = 1 / 8, 2**25


def decode_for_many_rows(graph: KernelGraph, context: PassContext) -> KernelGraph:
    if (most_rows := context.constraints.decoding_rows) is None:
        return graph
    weights = {x for k in graph.kernels if not k.runs_at_load for x in k.reads if x.is_constant}
    room = max(MOST_SHARE * sum(dims.typical(x.bytes) for x in weights), FREE_BYTES)

    def rewrite(kernel: Kernel, builder: KernelBuilder) -> None:
        if isinstance(kernel, MatmulKernel) and kernel.encoded and not kernel.runs_at_load:
            is_few = dims.is_at_most(kernel.a.shape[1], most_rows)
            size = dims.typical(dims.product(kernel.b.shape)) * kernel.precision.itemsize
            if is_few != 1 and size <= room:
                _add_decoded(replace(kernel, when=kernel.when * (1 - is_few)), builder)
                kernel = replace(kernel, when=kernel.when * is_few)
        if kernel.when != 0:
            builder.add(kernel)

    return graph.rewritten(context.buffers, rewrite)


def _add_decoded(product: MatmulKernel, builder: KernelBuilder) -> None:
    shape = product.b.shape
    buffer = builder.buffer(product.right_type, dims.product(shape) * product.when)
    strides = strides_of(shape, (0, 2, 1))
    builder.add(LoopKernel(Store.strided(buffer, strides, product.b), when=product.when))
    builder.add(replace(product, b=stored_in(buffer, shape, strides), encoded=None))
