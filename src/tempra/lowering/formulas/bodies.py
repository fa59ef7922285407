"""What one element of each primitive is. Nothing here names a device, a tile or a thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.lowering.formulas.lazy import Lazy, Position, pointwise, position_in, unflatten
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.dtypes import I64, is_float
from tempra.symbolic.scalar import Fault, Scalar, apply, select

Body = Callable[..., Lazy]
_BODIES: dict[type[p.Op], Body] = {}


def body_of(value: Value, operands: Sequence[Lazy]) -> Lazy:
    return _BODIES[type(value.op)](value.op, value, *operands)


def lowering(op: type[p.Op]) -> Callable[[Body], Body]:
    """Register a function of the primitive, the value that it gives, and its operands."""
    return lambda body: _BODIES.setdefault(op, body)


# Pointwise


@lowering(p.Iota)
def iota(op: p.Iota, out: Value) -> Lazy:
    return pointwise(out.shape, lambda at: scalar.index(at[0]))


@lowering(p.Map)
def scalar_function(op: p.Map, out: Value, *operands: Lazy) -> Lazy:
    values = [operand.broadcast_to(*out.shape).value for operand in operands]
    if op.function in ("div", "rem") and not is_float(out.dtype):
        return Lazy(out.shape, _divide_integers(op.function, out, *values), out.dtype)
    return Lazy(out.shape, apply(op.function, *values), out.dtype)


def _divide_integers(function: str, out: Value, a: Scalar, b: Scalar) -> Scalar:
    """Processors trap on a divisor of 0, and on the lowest integer over -1. Neither gets there."""
    fault = Fault(", ".join(out.nodes), "integer division by zero")
    is_zero = apply("eq", b, 0)
    b = select(is_zero, 1, scalar.check(fault, b, is_zero))
    if b.dtype.kind == "u":
        return apply(function, a, b)
    negates = apply("eq", b, -1)
    result = apply(function, a, select(negates, 1, b))
    return select(negates, apply("neg", result), result)


@lowering(p.Cast)
def cast(op: p.Cast, out: Value, x: Lazy) -> Lazy:
    if not op.rounds:
        return Lazy(out.shape, x.value, op.dtype)
    return pointwise(out.shape, lambda at: x[at].to(op.dtype))


@lowering(p.Reinterpret)
def reinterpret(op: p.Reinterpret, out: Value, x: Lazy) -> Lazy:
    return pointwise(out.shape, lambda at: scalar.bitcast(x[at].to(out.inputs[0].dtype), op.dtype))


@lowering(p.Assert)
def assertion(op: p.Assert, out: Value, x: Lazy, holds: Lazy) -> Lazy:
    """The kernel goes on with 0, so that no later check reports a mere consequence."""
    fault = Fault(", ".join(out.nodes), op.message)
    return replace(x, value=select(holds.value, scalar.check(fault, x.value, ~holds.value), 0))


# Data movement


@lowering(p.Reshape)
def reshape(op: p.Reshape, out: Value, x: Lazy) -> Lazy:
    return x.reshaped(*op.shape)


@lowering(p.Transpose)
def transpose(op: p.Transpose, out: Value, x: Lazy) -> Lazy:
    return x.transposed(*op.perm)


@lowering(p.Broadcast)
@lowering(p.Stretch)
def broadcast(op: p.Broadcast, out: Value, x: Lazy) -> Lazy:
    return x.broadcast_to(*out.shape)


@lowering(p.Slice)
def strided_slice(op: p.Slice, out: Value, x: Lazy) -> Lazy:
    return x.view(out.shape, lambda at: p.replaced(at, op.axis, op.start + at[op.axis] * op.step))


@lowering(p.Concat)
def concat(op: p.Concat, out: Value, *pieces: Lazy) -> Lazy:
    return concatenated(op.axis, pieces, out.shape)


def concatenated(axis: int, pieces: Sequence[Lazy], shape: Shape) -> Lazy:
    def element(at: Position) -> Scalar:
        index, start = at[axis], dims.total(piece.shape[axis] for piece in pieces)
        result = scalar.const(0, pieces[0].value.dtype)
        for piece in reversed(pieces):
            start -= piece.shape[axis]
            here = scalar.inside(index - start, piece.shape[axis])
            result = scalar.guarded(here, piece[p.replaced(at, axis, index - start)], result)
        return result

    widest = max((piece.dtype for piece in pieces), key=lambda dtype: dtype.itemsize)
    return pointwise(shape, element, widest)


@lowering(p.Pad)
def pad(op: p.Pad, out: Value, x: Lazy, fill: Lazy | None = None) -> Lazy:
    def source(index: Dim, size: Dim) -> Dim:
        if dims.within(index, size):
            return index
        if op.mode == "edge":
            return dims.minimum(dims.maximum(index, 0), size - 1)
        if op.mode == "wrap":
            return index % size
        period = dims.maximum(2 * size - 2, 1)
        return dims.minimum(index % period, period - index % period)

    if fill is not None:
        return replace(x.padded(op.before, out.shape, fill.value), dtype=out.dtype)
    return x.view(
        out.shape,
        lambda at: [source(i - b, n) for i, b, n in zip(at, op.before, x.shape, strict=True)],
    )


@lowering(p.Update)
def update(op: p.Update, out: Value, target: Lazy, values: Lazy, starts: Lazy) -> Lazy:
    count, before = values.shape[op.axis], before_update(op, target, starts, out.shape)

    def element(at: Position) -> Scalar:
        is_written, first = first_updated(op, count, starts[at[:1]])
        distance = (at[op.axis] - first) % op.length if op.wraps else at[op.axis] - first
        is_new = is_written & scalar.inside(distance, count)
        return scalar.guarded(is_new, values[p.replaced(at, op.axis, distance)], before[at])

    return pointwise(out.shape, element, out.dtype)


def before_update(op: p.Update, target: Lazy, starts: Lazy, shape: Shape) -> Lazy:
    """The result, apart from the values that are written."""
    extended = target.padded((0,) * len(shape), shape)
    if not op.truncates:
        return extended
    at = position_in(shape)
    is_kept = apply("lt", scalar.index(at[op.axis]), starts[at[:1]])
    return replace(extended, value=select(is_kept, extended.value, 0))


def first_updated(op: p.Update, count: Dim, start: Scalar) -> tuple[Scalar, Dim]:
    """Whether a sample's values are written, and a place for the first that is safe either way."""
    is_written, places = apply("le", 0, start), op.length if op.wraps else op.length - count + 1
    if op.wraps:
        start = apply("rem", start, scalar.index(dims.maximum(places, 1)))
    else:
        is_written &= apply("lt", start, scalar.index(places))
    return is_written, scalar.indirect(select(is_written, start, 0), places)


@lowering(p.Gather)
def gather(op: p.Gather, out: Value, x: Lazy, *indices: Lazy) -> Lazy:
    picked = slice(op.axis, op.axis + out.rank - len(x.shape) + len(indices))
    unproved: list[tuple[Scalar, Dim]] = []

    def checked(axis: int, index: Scalar) -> Dim:
        size, name = x.shape[axis], out.inputs[1 + axis - op.axis].name
        origin = f" in {name!r}".replace("{", "{{").replace("}", "}}") if name else ""
        message = f"index {{value}}{origin} is out of range for an axis of size {{limit}}"
        length = scalar.index(size)
        valid = apply("le", scalar.index(-size), index) & apply("lt", index, length)
        index = scalar.check(Fault(", ".join(out.nodes), message, size), index, ~valid)
        safe = select(valid, select(apply("lt", index, 0), index + length, index), 0)
        position = scalar.indirect(safe, size)
        if valid is not scalar.TRUE:
            unproved.append((safe, position))
        return position

    def source(at: Position) -> list[Dim]:
        values = [index.broadcast_to(*out.shape[picked])[at[picked]].to(I64) for index in indices]
        middle = [checked(axis, value) for axis, value in enumerate(values, op.axis)]
        return [*at[: op.axis], *middle, *at[picked.stop :]]

    result = x.view(out.shape, source)
    value = result.value
    for index, position in unproved:
        # No address depends on an axis of size 1, or a broadcast one. This select never takes its
        # second way, but keeps the check.
        if dims.as_atom(position) not in value.variables:
            value = select(apply("le", 0, index), value, index.to(value.dtype))
    return replace(result, value=value)


# Reductions


def reduced(
    function: str, x: Lazy, axes: Sequence[int], body: Callable[[Scalar], Scalar]
) -> Scalar:
    """`body` of each element, combined over some axes, as a function of the other axes."""
    sizes = tuple(x.shape[axis] for axis in axes)

    def element(flat: Dim) -> Scalar:
        moving = dict(zip(axes, unflatten(flat, sizes), strict=True))
        return body(x[[moving.get(axis, kept.dim) for axis, kept in enumerate(x.axes)]])

    return scalar.reduce(function, dims.product(sizes), element)


@lowering(p.Reduce)
def reduce(op: p.Reduce, out: Value, x: Lazy) -> Lazy:
    return Lazy(out.shape, reduced(op.function, x, op.axes, lambda item: item), out.dtype)


@lowering(p.Softmax)
def softmax(op: p.Softmax, out: Value, x: Lazy) -> Lazy:
    peak = reduced("max", x, [op.axis], lambda item: item)
    total = reduced("add", x, [op.axis], lambda item: apply("exp", item - peak))
    return Lazy(out.shape, apply("exp", x.value - peak) * apply("div", 1, total), out.dtype)


@lowering(p.Normalize)
def normalize(op: p.Normalize, out: Value, x: Lazy) -> Lazy:
    return Lazy(out.shape, normalized(x, op.axes, op.centred, op.epsilon), out.dtype)


def normalized(x: Lazy, axes: Sequence[int], is_centred: bool, epsilon: float) -> Scalar:
    count = scalar.index(dims.product(x.shape[axis] for axis in axes)).to(x.value.dtype)
    mean = reduced("add", x, axes, lambda item: item) / count

    def centred(item: Scalar) -> Scalar:
        return item - mean if is_centred else item

    # The squares are of centred values: E[x^2] - E[x]^2 would cancel badly under a large mean.
    variance = reduced("add", x, axes, lambda item: centred(item) * centred(item)) / count
    return centred(x.value) * apply("div", 1, apply("sqrt", variance + epsilon))


def over_taps(
    function: str, windows: Sequence[p.Window], body: Callable[[Position], Scalar]
) -> Scalar:
    sizes = tuple(window.size for window in windows)
    return scalar.reduce(function, dims.product(sizes), lambda tap: body(unflatten(tap, sizes)))


def under_window(
    windows: Sequence[p.Window], output: Sequence[Dim], tap: Sequence[Dim]
) -> list[Dim]:
    return [w.source(index, t) for w, index, t in zip(windows, output, tap, strict=True)]


@lowering(p.Pool)
def pool(op: p.Pool, out: Value, x: Lazy) -> Lazy:
    nothing = scalar.identity(op.function, x.value.dtype)

    def element(at: Position) -> Scalar:
        def item(tap: Position) -> Scalar:
            return x.at_or([*at[:2], *under_window(op.windows, at[2:], tap)], nothing)

        return over_taps(op.function, op.windows, item)

    return pointwise(out.shape, element, out.dtype)


# Products that no template takes, such as those of integers


@lowering(p.MatMul)
def matmul(op: p.MatMul, out: Value, a: Lazy, b: Lazy) -> Lazy:
    a, b = (x.broadcast_to(*out.shape[:-2], *x.shape[-2:]) for x in (a, b))

    def element(at: Position) -> Scalar:
        *batch, row, column = at
        return scalar.reduce("add", a.shape[-1], lambda k: a[*batch, row, k] * b[*batch, k, column])

    return pointwise(out.shape, element, out.dtype)


@lowering(p.Conv)
def conv(op: p.Conv, out: Value, x: Lazy, weights: Lazy) -> Lazy:
    filters, channels, *_ = weights.shape

    def element(at: Position) -> Scalar:
        image, k, *pixel = at
        first = k // (filters // op.groups) * channels

        def product(flat: Dim) -> Scalar:
            c, *tap = unflatten(flat, weights.shape[1:])
            source = [image, first + c, *under_window(op.windows, pixel, tap)]
            return x.at_or(source, 0) * weights[k, c, *tap]

        return scalar.reduce("add", dims.product(weights.shape[1:]), product)

    return pointwise(out.shape, element, out.dtype)
