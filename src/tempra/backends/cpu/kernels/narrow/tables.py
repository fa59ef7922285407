"""An embedding table of 16-bit floats that is tied to a product is kept once, in its panels."""

from __future__ import annotations

from tempra.backends.cpu.kernels.narrow.floats import DecodingProduct
from tempra.backends.cpu.operands import start_of
from tempra.lowering.formulas.lazy import Lazy, stored_in
from tempra.lowering.kernel_graph import KernelGraph
from tempra.lowering.kernels import Kernel
from tempra.symbolic import scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.scalar import Load, Scalar


def with_shared_tables(graph: KernelGraph) -> KernelGraph:
    """Lookups in such a table read the product's panels instead."""
    products = {
        table: kernel
        for kernel in graph.kernels
        if isinstance(kernel, DecodingProduct) and kernel.source
        if (table := _table_behind(kernel.source))
    }

    def from_panels(load: Load) -> Scalar:
        is_lookup = bool(load.position.operands)  # A template may rely on a plain view's layout.
        if not is_lookup or (product := products.get(load.buffer)) is None:
            return load
        depth, width = product.left.shape[2], product.tile.columns
        row, k = load.offset // depth, load.offset % depth
        return scalar.load(*start_of(product.right, (0, row // width, k, row % width)), load.mask)

    def redirected(kernel: Kernel) -> Kernel:
        if kernel.runs_at_load or products.keys().isdisjoint(kernel.reads):
            return kernel
        return kernel.mapped(lambda lazy: lazy.with_loads(from_panels))

    return graph.with_kernels(map(redirected, graph.kernels))


def _table_behind(b: Lazy) -> Buffer | None:
    """The buffer that has the columns of b[0, k, n] as its rows, if there is one."""
    _, depth, columns = b.shape
    if b.access is None or b.access.buffer.size != depth * columns:
        return None
    table = stored_in(b.access.buffer, (1, columns, depth))
    return b.access.buffer if table.transposed(0, 2, 1).value is b.value else None
