"""Which of the GPU's templates writes each kernel, and the copies that they need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tempra.backends.cuda.chains import chained
from tempra.backends.cuda.images import VECTOR_BYTES, aligned_patches
from tempra.backends.cuda.kernels.depthwise import is_direct
from tempra.backends.cuda.kernels.matmul import BAND, PackedMatmul, interleaved_column
from tempra.backends.cuda.kernels.nms import add_tiled_nms
from tempra.backends.cuda.kernels.scatter import add_sorted_scatter
from tempra.backends.cuda.kernels.sorting import add_sorting
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.upsampling import in_phases
from tempra.lowering.constraints import Constraints
from tempra.lowering.formulas.encoded import CodeLayout, EncodedWeight
from tempra.lowering.formulas.encodings import rounded_to_tf32
from tempra.lowering.formulas.lazy import Lazy, digits_of
from tempra.lowering.kernel_graph import KernelBuilder, KernelGraph
from tempra.lowering.kernels import AttentionKernel, ConvKernel, Kernel, LoopKernel, MatmulKernel
from tempra.lowering.packing import packed_weight
from tempra.lowering.products import as_matmul, depthwise_as_formula, is_dequantized
from tempra.lowering.serial import NmsKernel, ScatterKernel, SortKernel
from tempra.program.records import CAPACITY
from tempra.scheduling.gates import gate_column
from tempra.scheduling.layouts import stays_in_planes
from tempra.scheduling.staging import packed, with_stored_image
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F32, DType

MOST_PROLOGUE_COST = 5  # of an operand that is computed inside a product, once for each tile
MOST_PROLOGUE_COLUMNS = 512
MOST_DECODING_ROWS = 32
LEAST_INTERLEAVED = 2**20  # results; fewer are better served by tiles narrower than a band
# A thread loads four words at once, and each of their codes then meets four neighbouring operands.
# `triton/nibbles.py` relies on this order.
CODE_LAYOUT = CodeLayout(columns=1, words=4, depth=64)


@dataclass(frozen=True)
class CudaTemplates:
    gpu: Architecture

    @property
    def constraints(self) -> Constraints:
        return Constraints(
            blocks=2 * self.gpu.processors,
            merges_kernels=True,
            prologue_cost=MOST_PROLOGUE_COST,
            patches_inputs=True,
            checks_overflow=True,
            code_layout=CODE_LAYOUT,
            decoding_rows=MOST_DECODING_ROWS,
        )

    def stage(self, kernel: Kernel, builder: KernelBuilder) -> None:
        match kernel:
            case MatmulKernel():
                builder.add(_matmul(kernel, builder))
            case ConvKernel():
                for part in in_phases(kernel) or [kernel]:
                    builder.add(_convolution(part, builder))
            case AttentionKernel():
                q, k, v = (
                    x if _is_cache(x) else _in_memory(x, kernel.precision, builder)
                    for x in kernel.operands[:3]
                )
                builder.add(replace(kernel, q=q, k=k, v=v))
            case SortKernel():
                add_sorting(kernel, builder)
            case NmsKernel():
                add_tiled_nms(kernel, builder)
            case ScatterKernel(function=str()):
                add_sorted_scatter(kernel, builder)
            case _:
                builder.add(kernel)

    def chained(self, graph: KernelGraph) -> Sequence[Kernel]:
        return chained(graph, self.gpu)


def _matmul(kernel: MatmulKernel, builder: KernelBuilder) -> PackedMatmul:
    a, rows, columns = kernel.a, dims.typical(kernel.a.shape[1]), dims.typical(kernel.b.shape[2])
    is_simple = not a.reductions and not any(load.position.operands for load in a.loads)
    is_read_rarely = columns <= MOST_PROLOGUE_COLUMNS or rows <= 16 or kernel.gates > 2
    if not (is_simple and is_read_rarely and a.cost <= MOST_PROLOGUE_COST):
        a = _in_memory(a, kernel.precision, builder)
    return _packed(replace(kernel, a=a), builder)


def _is_cache(x: Lazy) -> bool:
    """A cache is read where it lies, whatever its type, or each token would copy all of it."""
    return CAPACITY in x.value.variables and 1 in (x.stride(1), x.stride(2))


def _in_memory(x: Lazy, precision: DType, builder: KernelBuilder) -> Lazy:
    """An operand as a view of the right type, which is contiguous along one of its matrix axes."""
    is_ready = x.access and x.access.dtype == precision and 1 in (x.stride(1), x.stride(2))
    if is_ready:
        return x
    # Matrices that repeat, as the keys that several heads share do, are stored once.
    fine = x.reshaped(*digits_of(x, 0), *x.shape[1:])
    batch = (axis.extent if axis in fine.value.variables else 1 for axis in fine.axes[:-2])
    distinct = replace(fine, shape=(*batch, *x.shape[1:]))
    stored = builder.store(distinct, range(len(fine.shape)), precision)
    return stored.broadcast_to(*fine.shape).reshaped(*x.shape)


def _packed(
    kernel: MatmulKernel, builder: KernelBuilder, image: ConvKernel | None = None
) -> PackedMatmul:
    """Weights are packed with each column's products together, starting on a 16-byte boundary."""
    b, dtype, result, encoded = kernel.b, kernel.right_type, kernel.result, kernel.encoded
    batch, _, columns = b.shape
    interleaved = (
        b.is_constant
        and not encoded
        and result.buffer.dtype.itemsize == 1
        and kernel.precision != F32
        and kernel.gates == 1
        and columns % BAND == 0
        and dims.typical(dims.product(result.shape)) >= LEAST_INTERLEAVED
    )
    if interleaved:
        b = b.view(b.shape, lambda at: (*at[:2], interleaved_column(at[2])))
    if kernel.gates > 1:
        b = b.view(b.shape, lambda at: (*at[:2], gate_column(at[2], kernel)))
    if encoded:
        encoded = packed_weight(builder, _with_gates_in_turn(encoded, kernel), CODE_LAYOUT)
        b = encoded.decoded.reshaped(*b.shape)
    elif b.is_constant:
        b = replace(b, value=rounded_to_tf32(b.value)) if kernel.tf32 else b
        panels = packed(builder, b, 1, VECTOR_BYTES // dtype.itemsize, dtype)
        rows = panels.reshaped(batch, columns, dims.product(panels.shape[2:]))
        b = rows.view(b.shape, lambda at: (at[0], at[2], at[1]))
    else:
        b = _in_memory(b, dtype, builder)
    return PackedMatmul(
        result,
        kernel.a,
        b,
        interleaved,
        image,
        other_results=kernel.other_results,
        gates=kernel.gates,
        encoded=encoded,
        precision=kernel.precision,
        tf32=kernel.tf32,
    )


def _with_gates_in_turn(weight: EncodedWeight, kernel: MatmulKernel) -> EncodedWeight:
    if kernel.gates == 1:
        return weight
    codes, scales, zeros, offsets = (
        x.view(x.shape, lambda at: (at[0], gate_column(at[1], kernel)))
        for x in (weight.codes, *weight.parameters)
    )
    return EncodedWeight(weight.format, codes, scales, zeros, offsets, weight.dtype)


def _convolution(conv: ConvKernel, builder: KernelBuilder) -> Kernel:
    if conv.x.reductions:  # In a patch, each pixel's reductions would be computed again and again.
        conv = with_stored_image(builder, conv, conv.precision)
    if stays_in_planes(conv):
        store = depthwise_as_formula(conv)
        return LoopKernel(replace(store, values=replace(store.values, nodes=conv.nodes)))
    x, rank = conv.x, len(conv.x.shape)
    is_ready = x.access and x.access.dtype == conv.precision and x.stride(rank - 1) == 1
    is_aligned = dims.multiple(x.shape[-1]) * conv.precision.itemsize % VECTOR_BYTES == 0
    overlaps = any(window.stride < window.size for window in conv.windows)
    if conv.groups == 1 and not overlaps and not is_ready:  # Each input is in just one patch.
        matmul = as_matmul(conv)
        patches = builder.store(matmul.a, range(3), conv.precision)
        return _matmul(replace(matmul, a=patches), builder)
    if conv.groups == 1 and not is_aligned:
        matmul, image = aligned_patches(conv, builder)
        return _packed(matmul, builder, image)
    if not is_ready and not (is_direct(conv) and is_dequantized(x)):
        conv = with_stored_image(builder, conv, conv.precision)
    if is_direct(conv):
        weights = builder.store(conv.weights, [*range(1, rank), 0], conv.precision)
        return replace(conv, weights=weights)
    return _packed(as_matmul(conv), builder, conv)
