"""Matrix products, convolutions and pooling."""

from __future__ import annotations

from tempra.errors import ModelError, ShapeError
from tempra.graph import dims
from tempra.graph import primitives as p
from tempra.graph.dims import Dim, Shape
from tempra.graph.value import Value
from tempra.importer.registry import Ints, importer, one_of


@importer("MatMul")
def matmul(a: Value, b: Value) -> Value:
    if 0 in (a.rank, b.rank):
        raise ShapeError(f"cannot multiply {a.type} by {b.type}: a scalar is not a matrix")
    product = (a if a.rank > 1 else a.reshape(1, a.size)) @ (
        b if b.rank > 1 else b.reshape(b.size, 1)
    )
    return product.without([axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1])


@importer("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Value:
    if b.rank != 2:
        raise ShapeError(f"its second input must be a matrix, not {b.type}")
    product = matmul(a.swap_last() if transA and a.rank > 1 else a, b.swap_last() if transB else b)
    product = product if alpha == 1 else product * alpha
    return product if c is None or beta == 0 else product + (c if beta == 1 else c * beta)


@importer("Conv")
def conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    kernel = kernel_shape or weights.shape[2:]
    for given, size in zip(kernel, weights.shape[2:], strict=False):
        message = "kernel_shape {} does not fit weights of {}"
        x.graph.require(dims.is_equal(given, size), message, kernel, weights.shape)
    x.graph.require(int(x.rank == weights.rank), "{} and {} differ in rank", x.shape, weights.shape)
    windows, _ = _windows(x, kernel, strides, dilations, pads, auto_pad, ceil_mode=0)
    result = x.apply(p.Conv(windows, group), weights)
    return result if bias is None else result + bias.along(1, x.rank)


@importer("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,  # bears only on the second output
    strides: Ints = (),
) -> Value:
    windows, _ = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return x.apply(p.Pool("max", windows))


@importer("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    windows, pads_after = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    count = x.like(1)
    for axis, (window, after) in enumerate(zip(windows, pads_after, strict=True), 2):
        low, high = (
            (-window.before, x.shape[axis] + after) if count_include_pad else (0, x.shape[axis])
        )
        count = count * _taps_between(x, window, low, high).along(axis, x.rank)
    return x.apply(p.Pool("add", windows)) / count


def _taps_between(x: Value, window: p.Window, low: Dim, high: Dim) -> Value:
    """For each output, how many of its taps read positions from `low` up to `high`."""
    if dims.at_most(low, -window.before) and dims.at_most(window.reach, high):
        return x.like(window.size)
    starts = x.graph.iota(window.outputs).along(0, 2) * window.stride - window.before
    sources = starts + x.graph.iota(window.size) * window.dilation
    return ((sources < high) & ~(sources < low)).cast(x.dtype).reduce("add", [1])


def _windows(
    x: Value,
    kernel: Shape,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: str,
    ceil_mode: int,
) -> tuple[tuple[p.Window, ...], Shape]:
    """The window along each spatial axis, and the padding after each."""
    rank = x.rank - 2
    strides, dilations, pads = (
        strides or (1,) * rank,
        dilations or (1,) * rank,
        pads or (0,) * 2 * rank,
    )
    if rank < 1 or {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ShapeError(f"the kernel, strides, dilations and pads do not fit the axes of {x.type}")
    for name, values in {"kernel": kernel, "strides": strides, "dilations": dilations}.items():
        if not all(isinstance(value, int) and value > 0 for value in values):
            raise ModelError(f"{name} = {list(values)} must be fixed and positive")
    odd_pad_first = one_of(
        "auto_pad", auto_pad, {"NOTSET": None, "VALID": None, "SAME_UPPER": 0, "SAME_LOWER": 1}
    )
    windows, pads_after = [], []
    for axis, size in enumerate(x.shape[2:]):
        taps, stride = dims.typical(kernel[axis]), strides[axis]
        span = (taps - 1) * dilations[axis] + 1
        before: Dim
        after: Dim
        if odd_pad_first is None:
            before, after = (0, 0) if auto_pad == "VALID" else (pads[axis], pads[axis + rank])
            room = size + before + after - span
            outputs = room // stride + 1
            if ceil_mode:  # but the last window must start before the padding after the input
                outputs = dims.minimum(
                    dims.ceildiv(room, stride) + 1, dims.ceildiv(size + before, stride)
                )
            message = f"a window of {span} does not fit axis {axis + 2} of {{}}"
            x.graph.require(dims.is_at_most(1, outputs), message, x.shape)
        else:
            outputs = dims.ceildiv(size, stride)
            padding = dims.maximum((outputs - 1) * stride + span - size, 0)
            before = (padding + odd_pad_first) // 2
            after = padding - before
        windows.append(p.Window(taps, stride, dilations[axis], before, outputs))
        pads_after.append(after)
    return tuple(windows), tuple(pads_after)
