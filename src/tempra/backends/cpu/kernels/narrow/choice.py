"""Which products keep their weights narrow, and which kernel each gets."""

from __future__ import annotations

from tempra.backends.cpu.kernels.matmul import cheap_left
from tempra.backends.cpu.kernels.narrow.floats import CodeProduct, DecodingProduct, EncodedProduct
from tempra.backends.cpu.kernels.narrow.integers import add_integer_product
from tempra.backends.cpu.kernels.narrow.panels import VECTORS, code_layout
from tempra.backends.cpu.kernels.tiles import Tile
from tempra.backends.cpu.llvm.multipliers import FLOATS, multiplier_for
from tempra.backends.cpu.machines import Machine
from tempra.backends.cpu.operands import depth_loops
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import MatmulKernel
from tempra.lowering.packing import packed_weight
from tempra.precision.formats import BF16
from tempra.scheduling import staging
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F16, DType


def has_narrow_weights(machine: Machine, matmul: MatmulKernel) -> bool:
    return matmul.encoded is not None or _half_type(machine, matmul) is not None


def add_narrow_product(builder: KernelBuilder, machine: Machine, matmul: MatmulKernel) -> None:
    weight = matmul.encoded and packed_weight(builder, matmul.encoded, code_layout(machine))
    # Without sdot, ARM multiplies bytes more slowly than floats.
    if weight and weight.format.int8_activations and (machine.has_sdot or not machine.is_arm):
        add_integer_product(builder, matmul, weight)
        return
    result, left, (_, depth, columns) = matmul.result, cheap_left(builder, matmul.a), matmul.b.shape
    tile = Tile(*next(shape for shape in machine.tiles if shape[1] == VECTORS), machine.lanes)
    is_staged = depth_loops(left) is None
    step = weight.format.per_word if weight else DecodingProduct.step
    padded = dims.ceildiv(depth, step) * step
    if weight is None:
        source, dtype = staging.without_reductions(builder, matmul.b), _half_type(machine, matmul)
        assert dtype is not None
        right = source.padded((0, 0, 0), (1, padded, columns))
        right = staging.packed(builder, right, tile.columns, 1, dtype)
        builder.add(DecodingProduct(result, left, right, tile, is_staged, source=source))
        return
    # The formula reads padded panels, so it may be asked for elements beyond its own shape.
    shape = (1, tile.panels(columns), padded, tile.columns)
    right = weight.decoded.view(shape, lambda at: (at[2], at[1] * tile.columns + at[3]))
    kind = EncodedProduct if weight.format.levels else CodeProduct
    builder.add(kind(result, left, right, tile, is_staged, step=step, weight=weight))


def _half_type(machine: Machine, matmul: MatmulKernel) -> DType | None:
    """The type of a matrix of 16-bit weights, if one instruction widens them."""
    b = matmul.b
    dtype = b.access.dtype if b.access else b.dtype
    is_matrix = b.is_constant and b.shape[0] == 1 and b.shape[2] != 1
    is_widened = dtype == BF16 or (dtype == F16 and machine.converts_halves)
    return dtype if is_matrix and is_widened and multiplier_for(machine, matmul) == FLOATS else None
