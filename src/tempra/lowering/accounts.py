"""What a program records for people: the work of each kernel, and where ONNX tensors lie."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from tempra.lowering.formulas.lazy import Lazy, offset_of, position_in
from tempra.lowering.kernels import Kernel
from tempra.program.records import TensorLocation, Work
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim


def work_of(kernel: Kernel) -> Work:
    """A product counts its multiplications and additions, and a loop its arithmetic."""
    parts = scalar.walk(*(store.values.value for store in kernel.results))
    flops = 2 * kernel.multiplications
    if flops == 0:
        flops = dims.total(
            _evaluations(x.body if isinstance(x, scalar.Reduction) else x)
            for x in parts
            if isinstance(x, (scalar.Apply, scalar.Reduction))
            if x.dtype.kind == "f" and x.function != "cast"
        )
    read: dict[Buffer, Dim] = {}
    for load in dict.fromkeys(load for formula in kernel.formulas for load in formula.loads):
        read[load.buffer] = read.get(load.buffer, 0) + _evaluations(load)
    moved = [dims.minimum(count, b.size) * b.dtype.itemsize for b, count in read.items()]
    stores = (store for store in kernel.results if store.buffer in kernel.writes)
    moved += [dims.product(x.shape) * x.buffer.dtype.itemsize for x in stores]
    first, *others = kernel.writes
    return Work(first, kernel.arithmetic, flops, dims.total(moved), tuple(others))


def tensor_locations(tensors: Mapping[str, Lazy]) -> Iterator[TensorLocation]:
    """The named tensors that are evenly strided views of what some kernel writes."""
    for name, lazy in tensors.items():
        access = lazy.access
        if access and access.buffer.role in (Role.ACTIVATION, Role.OUTPUT):
            axes = range(len(lazy.shape))
            strides = tuple(0 if x is None else x for x in map(lazy.stride, axes))
            start = access.offset - offset_of(position_in(lazy.shape), strides)
            if _is_a_size([start, *strides]):
                yield TensorLocation(name, access.buffer, start, lazy.shape, strides)


def _evaluations(part: scalar.Scalar) -> Dim:
    """How many different values an expression takes. A loop of uneven length counts once."""
    extents = (axis.extent for axis in part.variables if isinstance(axis, dims.Axis))
    return dims.product(extent for extent in extents if _is_a_size([extent]))


def _is_a_size(formulas: Iterable[Dim]) -> bool:
    return all(isinstance(v, dims.Symbol) for dim in formulas for v in dims.variables(dim))
