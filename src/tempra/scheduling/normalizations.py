"""Fold a layer normalization or an RMS normalization into the products that use it.

    (normalize(x) * gain + bias) @ w == x @ centred(gain * w) * scale + bias @ w

Here `scale` is one number for each row, and centring takes each column's mean out of the weights,
which does what taking each row's mean out of `x` would. So the normalized tensor is never stored,
and a kernel only finds the rows' statistics. A residual connection recomputes its elements.

A mean that is large beside the deviation costs digits here. It costs as many when `x` is rounded to
half precision, so only such an `x` is taken.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tempra.lowering.formulas.bodies import normalized
from tempra.lowering.formulas.lazy import Lazy, position_in, stored_in
from tempra.lowering.kernel_graph import KernelBuilder, KernelGraph
from tempra.lowering.kernels import Kernel, LoopKernel, MatmulKernel, Store
from tempra.lowering.loops import loop_nest
from tempra.scheduling.context import PassContext
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32, is_float
from tempra.symbolic.scalar import Apply, Argument, Const, Load, Scalar, apply

MOST_RECOMPUTED = 2**18  # For more elements, a residual connection does better to load them.
_LEAST_GAIN = 2.0**-100
_LEAST_VARIANCE = 2.0**-20  # of the mean square: less is only the last bit of a float16


@dataclass(frozen=True)
class RowStatistics(LoopKernel):
    """Each result has one number for each row of `x`, from sums along that row."""

    x: Lazy


@dataclass(frozen=True)
class _Normalization:
    x: Lazy  # a view of [rows, columns]
    gain: Lazy
    bias: Lazy
    centred: bool
    epsilon: float

    @property
    def width(self) -> Dim:
        return self.x.shape[1]


def fold_normalizations(graph: KernelGraph, context: PassContext) -> KernelGraph:
    # A decoder's products for one token take in the whole normalization, with the same weights.
    if graph.caches or not context.constraints.merges_kernels:
        return graph
    found = {
        kernel.result.buffer: norm
        for kernel in graph.kernels
        if (norm := _normalization_in(kernel)) and _can_fold(graph, kernel.result.buffer, norm)
    }
    statistics: dict[Buffer, list[Lazy]] = {}

    def rewrite(kernel: Kernel, builder: KernelBuilder) -> None:
        if norm := found.get(buffer := kernel.result.buffer):
            readers = (graph.kernels[n] for n in graph.readers[buffer])
            is_residual = any(_loads_in(x.results, buffer) for x in readers)
            statistics[buffer] = _add_statistics(norm, is_residual, builder)
            return
        for buffer in filter(found.__contains__, kernel.reads):
            assert isinstance(kernel, MatmulKernel)
            kernel = _recomputing(kernel, buffer, found[buffer], statistics[buffer], builder)
            if buffer in kernel.reads:
                kernel = _folded(kernel, found[buffer], statistics[buffer][0], builder)
        builder.add(kernel)

    stored = {name: x for name, x in graph.tensors.items() if x.loads[0].buffer not in found}
    return replace(graph.rewritten(context.buffers, rewrite), tensors=stored)


# Recognition


def _normalization_in(kernel: Kernel) -> _Normalization | None:
    """If the kernel normalizes the rows of a half-precision activation into a dense buffer."""
    if not isinstance(kernel, LoopKernel) or len(kernel.results) > 1:
        return None
    if not kernel.result.values.reductions or kernel.result.buffer.role is not Role.ACTIVATION:
        return None
    nest = loop_nest(kernel.result)
    rows, inner = dims.product(nest.store.shape[: nest.outer]), nest.store.shape[nest.outer :]
    if len(inner) != 1 or not isinstance(width := inner[0], int):
        return None
    store = nest.store.viewed(lambda lazy: lazy.reshaped(rows, width))
    values, (row, column) = store.values, position_in(store.shape)
    loads = [x for x in values.loads if values.axes[1] in x.variables and not x.buffer.is_constant]
    if len(loads) != 1 or store.offset != row * width + column or store.buffer.size != rows * width:
        return None
    (load,) = loads
    x = Lazy(store.shape, load.to(F32), load.dtype, values.nodes)
    is_rounded = load.buffer.role is Role.ACTIVATION and is_float(x.dtype) and x.dtype.itemsize == 2
    if not is_rounded or x.stride(1) != 1:
        return None
    centred = len(values.reductions) > 1
    for part in values.parts:
        match part:
            case Apply(function="sqrt", arguments=(Apply(arguments=(_, Const() as epsilon)),)):
                core = normalized(x, (1,), centred, epsilon.value)
                if factors := _gain_and_bias(values, values.value, core):
                    gain, bias = (_along_columns(values, factor) for factor in factors)
                    return _Normalization(x, gain, bias, centred, epsilon.value)
    return None


def _gain_and_bias(tensor: Lazy, value: Scalar, core: Scalar) -> tuple[Scalar, Scalar] | None:
    """If the value is `core * gain + bias`, with constants that vary only by column."""
    if value is core:
        return scalar.const(1, F32), scalar.const(0, F32)
    if not isinstance(value, Apply) or not is_float(value.dtype):
        return None
    if value.function == "cast":
        return _gain_and_bias(tensor, value.arguments[0], core)
    if value.function in ("add", "mul") and value.dtype == F32:
        for inner, other in (value.arguments, value.arguments[::-1]):
            if _is_by_column(tensor, other) and (found := _gain_and_bias(tensor, inner, core)):
                gain, bias = found
                if value.function == "add":
                    return gain, other if scalar.known(bias) == 0 else bias + other
                return gain * other, bias if scalar.known(bias) == 0 else bias * other
    return None


def _is_by_column(tensor: Lazy, value: Scalar) -> bool:
    """Whether a value is known at load, and varies at most along the tensor's last axis."""
    is_constant = all(x.buffer.is_constant for x in scalar.walk(value) if isinstance(x, Load))
    return is_constant and value.variables <= {tensor.axes[-1]}


def _along_columns(tensor: Lazy, value: Scalar) -> Lazy:
    first = [0] * (len(tensor.shape) - 1)
    return Lazy(tensor.shape, value, F32).view(tensor.shape[-1:], lambda at: (*first, *at))


def _can_fold(graph: KernelGraph, buffer: Buffer, norm: _Normalization) -> bool:
    """Whether only products read it, as whole rows by weights or in their epilogues."""
    (number, *others), source = graph.writers[buffer], norm.x.loads[0].buffer
    if others or max(graph.writers[source]) > number:
        return False
    is_multiplied, is_small = False, dims.typical(buffer.size) <= MOST_RECOMPUTED
    for kernel in (graph.kernels[n] for n in graph.readers.get(buffer, ())):
        if not isinstance(kernel, MatmulKernel) or any(x.buffer == buffer for x in kernel.b.loads):
            return False
        if any(
            x.mask is not scalar.TRUE or not is_small for x in _loads_in(kernel.results, buffer)
        ):
            return False
        if any(x.buffer == buffer for x in kernel.a.loads):
            has_weights = kernel.b.is_constant and kernel.b.shape[0] == 1 and not kernel.encoded
            if not has_weights or kernel.precision != norm.x.dtype or _row(kernel, norm) is None:
                return False
            is_multiplied = True
    return is_multiplied


def _loads_in(stores: Sequence[Store], buffer: Buffer) -> list[Load]:
    return [load for store in stores for load in store.values.loads if load.buffer == buffer]


def _row(product: MatmulKernel, norm: _Normalization) -> Dim | None:
    """Which of the normalization's rows each row of the left operand is, if it is a whole one."""
    a = product.a
    if not a.access or a.stride(2) != 1 or a.shape[2] != norm.width:
        return None
    start = dims.substitute(a.access.offset, {a.axes[2]: 0})
    return start // norm.width if start % norm.width == 0 else None


# The new kernels


def _add_statistics(norm: _Normalization, is_residual: bool, builder: KernelBuilder) -> list[Lazy]:
    """A row's scale and, if it is needed, the shift that makes `x * scale + shift` normalized."""
    x, shape = norm.x, norm.x.shape[:1]
    (row,) = position_in(shape)

    def mean_of(term: Callable[[Scalar], Scalar]) -> Scalar:
        total = scalar.reduce("add", norm.width, lambda column: term(x[row, column]))
        return total * (1 / dims.typical(norm.width))

    square = mean_of(lambda item: item * item)
    mean = mean_of(lambda item: item) if norm.centred else None
    variance = square - mean * mean if mean else square
    # A constant row must give zeros, though its product with the rounded weights is not quite 0.
    varies = ~apply("le", variance, square * _LEAST_VARIANCE)
    scale = varies.to(F32) / apply("sqrt", apply("max", variance, 0) + norm.epsilon)
    values = [scale, mean * scale * -1] if mean and is_residual else [scale]
    stores = [
        Store.strided(builder.buffer(F32, shape[0]), (1,), Lazy(shape, value, F32, x.nodes))
        for value in values
    ]
    builder.add(RowStatistics(stores[0], x, other_results=tuple(stores[1:])))
    return [stored_in(store.buffer, shape) for store in stores]


def _recomputing(
    product: MatmulKernel,
    buffer: Buffer,
    norm: _Normalization,
    statistics: Sequence[Lazy],
    builder: KernelBuilder,
) -> MatmulKernel:
    """The product with an epilogue that computes normalized elements where it loaded them."""

    def element(load: Load) -> Scalar | None:
        if load.buffer != buffer:
            return None
        row, column = load.offset // norm.width, load.offset % norm.width
        scale, *shift = (x[(row,)] for x in statistics)
        gain, bias = (x if x.cost <= 2 else builder.store(x) for x in (norm.gain, norm.bias))
        return sum(shift, norm.x[row, column] * scale) * gain[(column,)] + bias[(column,)]

    stores = [replace(x, values=x.values.with_loads_computed(element)) for x in product.results]
    return product.with_results(stores)


def _folded(
    product: MatmulKernel, norm: _Normalization, scales: Lazy, builder: KernelBuilder
) -> MatmulKernel:
    row, (_, depth, columns) = _row(product, norm), product.b.shape
    assert row is not None

    def stored(shape: tuple[Dim, ...], value: Scalar) -> Lazy:
        lazy = Lazy(shape, value, F32, norm.x.nodes)
        return lazy if scalar.known(value) is not None else builder.store(lazy, range(len(shape)))

    def column_sums(factors: Lazy, width: Dim = columns, gate: int = 0) -> Scalar:
        n = gate * width + position_in((width,))[0]
        return scalar.reduce("add", depth, lambda k: factors[(k,)] * product.b[0, k, n])

    # With gains of up to a half, the new weights stay in the range of their type.
    peak = scalar.reduce("max", depth, lambda k: apply("abs", norm.gain[(k,)]))
    peak = stored((), apply("max", peak * 2, _LEAST_GAIN)).value
    gain = replace(norm.gain, value=norm.gain.value / peak)
    _, k, n = position_in(product.b.shape)
    weights = gain[(k,)] * product.b.value
    if norm.centred:
        weights -= stored((columns,), column_sums(gain) / dims.typical(depth))[(n,)]

    # Each gate's own bias joins the normalization's.
    width, column = product.result.shape[2], position_in(product.result.shape)[2]
    sums: dict[Scalar, Scalar] = {}
    for gate in range(product.gates):
        total: Scalar = Argument(F32, gate)
        value = total * (scales[(row,)] * peak)
        if scalar.known(norm.bias.value) != 0:
            total, own = _with_bias(product, total)
            value += stored((width,), column_sums(norm.bias, width, gate) + own.value)[(column,)]
        sums[total] = value
    stores = [x.replacing(sums) for x in product.results]
    a = replace(product.a, value=norm.x[row, position_in(product.a.shape)[2]], dtype=norm.x.dtype)
    b = replace(product.b, value=weights)
    return replace(product.with_results(stores), a=a, b=b)


def _with_bias(product: MatmulKernel, total: Scalar) -> tuple[Scalar, Lazy]:
    """The sum plus its bias, and that bias, if the epilogue uses it in no other way."""
    values = product.result.values
    parts = scalar.walk(*(x.values.value for x in product.results))
    match [part for part in parts if total in part.operands]:
        case [Apply(function="add") as biased]:
            for other in biased.arguments:
                if other is not total and _is_by_column(values, other):
                    return biased, _along_columns(values, other)
    return total, _along_columns(values, scalar.const(0, F32))
