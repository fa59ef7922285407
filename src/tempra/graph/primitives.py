"""The operations that graphs are made of, and the type that each gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tempra.errors import ModelError, ShapeError
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.dtypes import BOOL, F32, I64, DType, is_float, kind_of, summed_as
from tempra.symbolic.functions import FUNCTIONS, result_type
from tempra.symbolic.scalar import Scalar
from tempra.symbolic.types import Require, TensorType, broadcast, unify


@dataclass(frozen=True)
class Op:
    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        return inputs[0]


# Sources


@dataclass(frozen=True)
class Leaf(Op):
    type: TensorType

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        return self.type


@dataclass(frozen=True)
class Input(Leaf):
    name: str


@dataclass(frozen=True)
class Weight(Leaf):
    """An initializer. Passes do not see its contents, so that it can be replaced later."""

    name: str


@dataclass(frozen=True)
class Constant(Leaf):
    """A small tensor known at build time: its bytes, or for integers, symbolic elements."""

    elements: bytes | tuple[Dim, ...]


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ..., extent - 1."""

    extent: Dim

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        return TensorType(I64, (self.extent,))


# Pointwise


@dataclass(frozen=True)
class Map(Op):
    """A scalar function of inputs that broadcast together."""

    function: str

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        operands = inputs[1:] if self.function == "select" else inputs
        dtype = _common_type(*operands)
        require_defined(self.function, dtype)
        if self.function == "select" and inputs[0].dtype != BOOL:
            raise ModelError(f"the condition must be bool, not {inputs[0].dtype}")
        shape = broadcast([x.shape for x in inputs], require)
        return TensorType(result_type(self.function, dtype), shape)


@dataclass(frozen=True)
class Cast(Op):
    """Unless it `rounds`, a float32 becomes a float16 only if it is stored, as a `Map`'s does."""

    dtype: DType
    rounds: bool = True

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype, inputs[0].shape)


@dataclass(frozen=True)
class Reinterpret(Op):
    """The same bits, as another type of that size."""

    dtype: DType

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype, inputs[0].shape)


@dataclass(frozen=True)
class Assert(Op):
    """Input 0. Wherever input 1 is false, the run fails with a message that may show `{value}`."""

    message: str


@dataclass(frozen=True)
class Quantize(Op):
    """x / scale + zero, in the nearest finite number of zero's type, for inputs x, scale, zero.

    The first two are float32, and all three broadcast. For integers, the quotient is rounded.
    """

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        dtype = inputs[2].dtype
        if dtype == BOOL or (dtype.itemsize > 2 and not is_float(dtype)):
            raise ModelError(f"cannot quantize to {dtype}")
        return TensorType(dtype, broadcast([x.shape for x in inputs], require))


@dataclass(frozen=True)
class Dequantize(Op):
    """(q - zero) * scale in float32, for inputs q, scale, zero, which broadcast."""

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        _common_type(inputs[0], inputs[2])
        return TensorType(F32, broadcast([x.shape for x in inputs], require))


# Data movement


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        same_size = dims.is_equal(x.size, dims.product(self.shape))
        require(same_size, "cannot reshape {} to {}", x.shape, self.shape)
        return TensorType(x.dtype, self.shape)


@dataclass(frozen=True)
class Transpose(Op):
    perm: tuple[int, ...]

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        if sorted(self.perm) != list(range(x.rank)):
            raise ShapeError(f"perm {list(self.perm)} does not permute the axes of {x}")
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.perm))


@dataclass(frozen=True)
class Broadcast(Op):
    shape: Shape

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        return TensorType(x.dtype, broadcast([x.shape, self.shape], require))


@dataclass(frozen=True)
class Stretch(Broadcast):
    """A broadcast in one direction: the result has just this shape."""

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        message = "cannot broadcast {} to {}"
        require(int(x.rank <= len(self.shape)), message, x.shape, self.shape)
        for size, target in zip(x.shape[::-1], self.shape[::-1], strict=False):
            fits = dims.is_equal(size, target) + dims.is_equal(size, 1)
            require(fits, message, x.shape, self.shape)
        return TensorType(x.dtype, self.shape)


@dataclass(frozen=True)
class Slice(Op):
    """`count` elements along one axis, from `start`, `step` apart. All of them lie inside."""

    axis: int
    start: Dim
    count: Dim
    step: int = 1

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        return TensorType(x.dtype, replaced(x.shape, self.axis, self.count))


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        first, *others = inputs
        shape, message = list(first.shape), f"cannot join {{}} and {{}} along axis {self.axis}"
        for x in others:
            require(int(x.rank == first.rank), message, first.shape, x.shape)
            for axis, size in enumerate(x.shape):
                if axis != self.axis:
                    shape[axis] = unify(shape[axis], size, require, message, first.shape, x.shape)
        shape[self.axis] = dims.short_size(dims.total(x.shape[self.axis] for x in inputs))
        return TensorType(_common_type(*inputs), tuple(shape))


@dataclass(frozen=True)
class Pad(Op):
    """Pads input 0, where the mode needs a value with the scalar input 1. Negative pads crop."""

    before: Shape
    after: Shape
    mode: str  # "constant", "edge", "reflect" or "wrap"

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        x = inputs[0]
        shape = tuple(map(dims.total, zip(self.before, x.shape, self.after, strict=True)))
        for size, padded in zip(x.shape, shape, strict=True):
            require(dims.is_at_most(0, padded), "cannot crop {} to {}", x.shape, shape)
            if self.mode != "constant":
                has_source = dims.is_at_most(1, size) + dims.is_equal(padded, 0)
                require(has_source, "cannot pad the empty {} with its own elements", x.shape)
        return TensorType(_common_type(*inputs), tuple(map(dims.short_size, shape)))


@dataclass(frozen=True)
class Update(Op):
    """A target, with values written along an axis from each sample's own start, as in a cache.

    The target is first extended with zeros to `length`. With `truncates`, what it has from the
    start on becomes zero too. With `wraps`, values go on from the end to the beginning. A sample
    whose start is negative, or whose values do not fit, gets none of them.
    """

    axis: int
    length: Dim
    truncates: bool = False
    wraps: bool = False

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        target, values, starts = inputs
        message, shapes = "cannot write {} into {}", (values.shape, target.shape)
        require(int(values.rank == target.rank), message, *shapes)
        longest = dims.maximum(target.shape[self.axis], values.shape[self.axis])
        require(dims.is_at_most(longest, self.length), message, *shapes)
        pairs = zip(*(replaced(shape, self.axis, self.length) for shape in shapes), strict=True)
        shape = tuple(unify(a, b, require, message, *shapes) for a, b in pairs)
        unify(starts.shape[0], shape[0], require, message, *shapes)
        return TensorType(_common_type(target, values), shape)


@dataclass(frozen=True)
class Gather(Op):
    """x[:, ..., :, i, j, ...] with `axis` leading slices. The index tensors broadcast.

    Negative indices count from the end, and one that is out of range is an error.
    """

    axis: int

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        x, *indices = inputs
        if wrong := [index for index in indices if index.dtype.kind != "i"]:
            raise ModelError(f"indices must be signed integers, not {wrong[0].dtype}")
        end = self.axis + len(indices)
        if end > x.rank:
            raise ShapeError(f"cannot index {end} axes of {x}")
        picked = broadcast([index.shape for index in indices], require)
        result = TensorType(x.dtype, (*x.shape[: self.axis], *picked, *x.shape[end:]))
        has_source = dims.is_at_most(1, x.size) + dims.is_equal(result.size, 0)
        require(has_source, "cannot pick elements from the empty {}", x.shape)
        return result


# Reductions. The reduced axes stay, with size 1.


@dataclass(frozen=True)
class Reduce(Op):
    function: Literal["add", "mul", "max", "min"]
    axes: tuple[int, ...]

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_defined(self.function, x.dtype)
        return TensorType(x.dtype, tuple(1 if i in self.axes else d for i, d in enumerate(x.shape)))


@dataclass(frozen=True)
class Softmax(Op):
    axis: int

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        return TensorType(_float_type(*inputs), inputs[0].shape)


@dataclass(frozen=True)
class Normalize(Op):
    """(x - mean) / sqrt(variance + epsilon) over `axes`; unless `centred`, the mean is 0."""

    axes: tuple[int, ...]
    epsilon: float
    centred: bool = True

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        return TensorType(_float_type(*inputs), inputs[0].shape)


@dataclass(frozen=True)
class Window:
    """A window sliding along one axis: output i, tap t reads i * stride + t * dilation - before."""

    size: int
    stride: int
    dilation: int
    before: Dim
    outputs: Dim

    def source(self, output: Dim, tap: Dim) -> Dim:
        return output * self.stride + tap * self.dilation - self.before

    @property
    def reach(self) -> Dim:
        """One past the last position that is read."""
        return self.source(self.outputs - 1, self.size - 1) + 1


@dataclass(frozen=True)
class Pool(Op):
    """A reduction of each window over the last axes. Positions outside the input are skipped."""

    function: Literal["add", "max"]
    windows: tuple[Window, ...]

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_defined(self.function, x.dtype)
        return TensorType(x.dtype, (*x.shape[:2], *(window.outputs for window in self.windows)))


# Products. Each back end has a tiled template for these.


@dataclass(frozen=True)
class MatMul(Op):
    """[..., rows, depth] by [..., depth, columns]. The leading axes broadcast."""

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        a, b = inputs
        message = "cannot multiply {} by {}: the inner dimensions differ"
        unify(a.shape[-1], b.shape[-2], require, message, a.shape, b.shape)
        batch = broadcast([a.shape[:-2], b.shape[:-2]], require)
        return TensorType(_product_type(a, b), (*batch, a.shape[-2], b.shape[-1]))


@dataclass(frozen=True)
class Conv(Op):
    """[batch, channels, *space] by [filters, channels / groups, *taps], padded with zeros."""

    windows: tuple[Window, ...]
    groups: int

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        x, weights = inputs
        filters, channels = weights.shape[:2]
        if self.groups < 1 or filters % self.groups != 0:
            raise ShapeError(f"cannot split {filters} filters into {self.groups} groups")
        message = f"the channels of {{}} do not fit weights of {{}} in {self.groups} group(s)"
        unify(x.shape[1], channels * self.groups, require, message, x.shape, weights.shape)
        space = (window.outputs for window in self.windows)
        dtype = _product_type(x, weights) if x.dtype.itemsize == 1 else _float_type(x, weights)
        return TensorType(dtype, (x.shape[0], filters, *space))


@dataclass(frozen=True)
class Attention(Op):
    """softmax(score(q @ k.T, *extras)) @ v, for inputs q, k, v, *extras with one batch shape.

    In `score`, argument 0 is a dot product, and argument i the element of the i-th extra that is
    broadcast to it. With `zero_if_undefined`, a row whose softmax is NaN has weights of zero.
    With `zero_if_masked`, so has a row whose scores are all -inf, while a NaN stays NaN.
    """

    score: Scalar
    zero_if_undefined: bool
    zero_if_masked: bool = False

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        q, k, v = inputs[:3]
        return TensorType(_float_type(q, k, v), (*q.shape[:-1], v.shape[-1]))


VIEWS = (Reshape, Transpose, Broadcast, Slice)
POINTWISE = (Map, Cast, Quantize, Dequantize)
PRODUCTS = (MatMul, Conv, Attention)


def replaced(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def require_defined(function: str, dtype: DType) -> None:
    if kind_of(dtype) not in FUNCTIONS[function].kinds:
        raise ModelError(f"{function} is not defined for {dtype}")


def _common_type(*inputs: TensorType) -> DType:
    if len({x.dtype for x in inputs}) > 1:
        raise ModelError(f"the element types differ: {', '.join(map(str, inputs))}")
    return inputs[0].dtype


def _product_type(a: TensorType, b: TensorType) -> DType:
    """8-bit operands are summed in 32 bits, and may differ in sign."""
    for x in (a, b):
        require_defined("mul", x.dtype)
    are_bytes = a.dtype.itemsize == b.dtype.itemsize == 1
    return summed_as(a.dtype if are_bytes else _common_type(a, b))


def _float_type(*inputs: TensorType) -> DType:
    if not is_float(dtype := _common_type(*inputs)):
        raise ModelError(f"expected floating-point numbers, not {dtype}")
    return dtype
