"""Matrix products and convolutions."""

from __future__ import annotations

import operator
from collections.abc import Callable

from tempra.errors import ShapeError
from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.importer.registry import Ints, importer
from tempra.importer.standard.axes import are_numbers
from tempra.importer.standard.nn.columns import image_to_columns
from tempra.importer.standard.nn.windows import sliding_windows
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F64, is_float


@importer("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return as_matrices(a, b, operator.matmul)


def as_matrices(a: Value, b: Value, multiply: Callable[[Value, Value], Value]) -> Value:
    """NumPy's rule: a vector is a row on the left, and a column on the right."""
    if 0 in (a.rank, b.rank):
        raise ShapeError(f"cannot multiply {a.type} by {b.type}: a scalar is not a matrix")
    product = multiply(a if a.rank > 1 else a.stacked(0), b if b.rank > 1 else b.stacked(1))
    return product.without([axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1])


@importer("Gemm")
def gemm_of_rows(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Value:
    """A `squeeze()` at batch 1 leaves a vector, which ONNX Runtime takes as one row."""
    rows = a.stacked(0) if a.rank == 1 else a
    return gemm(rows, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)


@importer("Gemm", since=29)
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
    dtype = product.dtype
    # An integer product is scaled in floating point, and truncated only at the end.
    if not is_float(dtype) and (alpha % 1 or beta % 1):
        product, c = product.cast(F64), c and c.cast(F64)
    product = product if alpha == 1 else product * alpha
    if c is not None and beta != 0:
        product = (product + (c if beta == 1 else c * beta)).no_larger_than(product)
    return product.cast(dtype)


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
    message = "kernel_shape {} does not fit weights of {}"
    x.graph.require_equal(kernel, weights.shape[2:], message, kernel, weights.shape)
    x.graph.require(int(x.rank == weights.rank), "{} and {} differ in rank", x.shape, weights.shape)
    windows, _ = sliding_windows(x, kernel, strides, dilations, pads, auto_pad, ceil_mode=0)
    if are_numbers(kernel):
        return with_bias(x.apply(p.Conv(windows, group), weights), bias)
    return with_bias(filtered(image_to_columns(x, kernel, windows), weights, group), bias)


def filtered(columns: Value, weights: Value, groups: int) -> Value:
    """A convolution, given its patches as [batch, channels, *kernel, *outputs]."""
    (batch, channels, *_), outputs = columns.shape, columns.shape[weights.rank :]
    filters, depth = weights.shape[0], dims.product(weights.shape[1:])
    fits = dims.is_equal(channels, weights.shape[1] * groups) * dims.is_equal(filters % groups, 0)
    message = f"{{}} channels do not fit weights of {{}} in {groups} group(s)"
    columns.graph.require(fits * (groups > 0), message, (channels,), weights.shape)
    patches = columns.reshape(batch, groups, depth, dims.product(outputs))
    result = weights.reshape(groups, filters // groups, depth) @ patches
    return result.reshape(batch, filters, *outputs)


def with_bias(x: Value, bias: Value | None) -> Value:
    """The bias has a number for each channel."""
    return x if bias is None else (x + bias.along(1, x.rank)).no_larger_than(x)
