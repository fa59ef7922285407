"""What a program records for people: the work of each kernel, and where ONNX tensors lie."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from tempra.graph.value import Value
from tempra.lowering.kernels import Kernel
from tempra.lowering.lazy import Lazy, offset_of, position_in
from tempra.program.records import TensorLocation, Work
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim


def work_of(kernel: Kernel) -> Work:
    """A product counts its multiplications and additions, and a loop its arithmetic."""
    result = kernel.result
    size = dims.product(result.shape)
    arithmetic = (x for x in result.values.parts if isinstance(x, (scalar.Apply, scalar.Reduction)))
    flops = 2 * kernel.multiplications
    if flops == 0:
        flops = dims.total(
            _evaluations(x.body if isinstance(x, scalar.Reduction) else x)
            for x in arithmetic
            if x.dtype.kind == "f" and x.function != "cast"
        )
    read: dict[Buffer, Dim] = {}
    for formula in (*kernel.operands, result.values):
        for load in formula.loads:
            read[load.buffer] = read.get(load.buffer, 0) + _evaluations(load)
    moved = [dims.minimum(count, b.size) * b.dtype.itemsize for b, count in read.items()]
    written = size * result.buffer.dtype.itemsize
    return Work(result.buffer, kernel.arithmetic, flops, dims.total([written, *moved]))


def stored_tensors(formulas: Mapping[Value, Lazy]) -> Iterator[TensorLocation]:
    """The named tensors that are evenly strided views of what some kernel writes."""
    for value, lazy in formulas.items():
        access = lazy.access
        if value.name and access and access.buffer.role in (Role.ACTIVATION, Role.OUTPUT):
            strides = tuple(0 if x is None else x for x in map(lazy.stride, range(value.rank)))
            start = access.offset - offset_of(position_in(lazy.shape), strides)
            if _is_a_size([start, *strides]):
                yield TensorLocation(value.name, access.buffer, start, value.shape, strides)


def _evaluations(part: scalar.Scalar) -> Dim:
    """How many different values an expression takes. A loop of uneven length counts once."""
    extents = (axis.extent for axis in part.variables if isinstance(axis, dims.Axis))
    return dims.product(extent for extent in extents if _is_a_size([extent]))


def _is_a_size(formulas: Iterable[Dim]) -> bool:
    return all(isinstance(v, dims.Symbol) for dim in formulas for v in dims.variables(dim))
