"""The tensors of fused plugins. What is done with them is recorded as standard ONNX operators."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tempra.plugins.ambient import Ambient
from tempra.plugins.failures import PluginError
from tempra.symbolic.dtypes import F32, I64, DType, is_float, named
from tempra.symbolic.types import TensorType, normalized_axis

Operand: TypeAlias = "Tensor | float | np.ndarray"
Size: TypeAlias = "Tensor | int"
Axes: TypeAlias = int | Sequence[int] | None

_END = 2**63 - 1
_POINTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Min Mish Mod Mul Neg Not Or
    Pow Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Tan Tanh Where
    Xor""".split()  # noqa: SIM905 - as a list, it would take a line for each
)


class Recorder(Protocol):
    loop_axes: int  # The indices of the enclosing loops span this many axes.

    def emit(
        self, operator: str, inputs: Sequence[Tensor | None], attributes: dict[str, Any], count: int
    ) -> list[Tensor]: ...


RECORDER = Ambient[Recorder]("these operations work only while a `fused` plugin is being built")


def _binary(operator: str) -> tuple[Any, Any]:
    return (lambda a, b: combined(operator, a, b)), (lambda a, b: combined(operator, b, a))


def _reduction(operator: str, widens: str = "", wide: DType = I64) -> Any:
    """As in NumPy, tensors of the kinds in `widens` are first cast to the `wide` type."""

    def reduce(self: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        axes = np.array(range(self.ndim) if axis is None else axis, I64).ravel()
        x = self.astype(wide) if self.dtype.kind in widens else self
        return onnx(operator, x, axes, keepdims=int(keepdims), noop_with_empty_axes=1)

    return reduce


class Tensor:
    """A tensor of the model that is being built. It has a type and a shape, and no values yet."""

    __array_ufunc__ = None  # This makes NumPy leave `array * tensor` to this class.

    def __init__(self, name: str, kind: TensorType) -> None:
        self._name, self._type = name, kind
        self._is_element = False  # If set, a loop's body sees it as a single number.

    def __repr__(self) -> str:
        return f"<tensor {self._type}>"

    def __bool__(self) -> bool:
        raise PluginError("a tensor has no value until run time", hint="choose with ops.where")

    def __iter__(self) -> Any:
        raise PluginError("Python cannot loop over a tensor", hint="use ops.loop or ops.sum_over")

    @property
    def dtype(self) -> DType:
        return self._type.dtype

    @property
    def ndim(self) -> int:
        return self._type.rank

    @functools.cached_property
    def shape(self) -> tuple[Any, ...]:
        """An int where the size is fixed, and else a scalar tensor of int64."""
        return tuple(
            dim if isinstance(dim, int) else onnx("Gather", onnx("Shape", self), np.int64(axis))
            for axis, dim in enumerate(self._type.shape)
        )

    def astype(self, dtype: DTypeLike) -> Tensor:
        return onnx("Cast", self, to=named(dtype) if isinstance(dtype, str) else np.dtype(dtype))

    def reshape(self, *shape: Any) -> Tensor:
        return onnx("Reshape", self, vector_of(_unpacked(shape)), allowzero=1)

    def transpose(self, *axes: Any) -> Tensor:
        order = _unpacked(axes) or range(self.ndim)[::-1]
        perm = [normalized_axis(n, self.ndim) for n in order]
        return onnx("Transpose", self, perm=perm) if perm else self

    def __getitem__(self, key: Any) -> Tensor:
        """Integers, slices, None and `...`, or else integers and index tensors for leading axes."""
        keys = key if isinstance(key, tuple) else (key,)
        return (_picked if any(isinstance(x, Tensor) for x in keys) else _sliced)(self, keys)

    def __neg__(self) -> Tensor:
        return onnx("Neg", self)

    def __abs__(self) -> Tensor:
        return onnx("Abs", self)

    def __invert__(self) -> Tensor:
        return onnx("Not", self)

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return combined("Equal", self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return ~(self == other)

    def __truediv__(self, other: Operand) -> Tensor:
        return _divided(self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return _divided(other, self)

    def __mod__(self, other: Operand) -> Tensor:
        return _remainder(self, other)

    def __rmod__(self, other: Operand) -> Tensor:
        return _remainder(other, self)

    def __floordiv__(self, other: Operand) -> Tensor:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Operand) -> Tensor:
        return _quotient(other, self)

    __add__, __radd__ = _binary("Add")
    __sub__, __rsub__ = _binary("Sub")
    __mul__, __rmul__ = _binary("Mul")
    __pow__, __rpow__ = _binary("Pow")
    __matmul__, __rmatmul__ = _binary("MatMul")
    __and__, __rand__ = _binary("And")
    __or__, __ror__ = _binary("Or")
    __lt__, __gt__ = _binary("Less")
    __le__, __ge__ = _binary("LessOrEqual")
    sum, mean = _reduction("ReduceSum", "b"), _reduction("ReduceMean", "biu", F32)
    max, min = _reduction("ReduceMax"), _reduction("ReduceMin")


def onnx(operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
    """Any standard operator, as of opset 23. It gives a tensor, or a list of `outputs` of them."""
    tensors = [x if x is None or isinstance(x, Tensor) else constant(x) for x in inputs]
    given = [x for x in tensors if x is not None]
    is_element = any(x._is_element for x in given)
    if is_element and not (operator in _POINTWISE and all(map(is_number, given))):
        raise PluginError(
            f"a loop's body works on single elements, which this {operator} does not",
            hint="index every axis of each tensor, and reduce with ops.sum_over or ops.max_over",
        )
    results = RECORDER.get().emit(operator, tensors, attributes, outputs)
    results[0]._is_element = is_element
    return results[0] if outputs == 1 else results


def constant(value: Any, dtype: DTypeLike | None = None) -> Tensor:
    """Python's floats are float32 unless a type is given."""
    if np.asarray(value).dtype.kind in "OSU":  # NumPy would turn None into NaN, and parse text.
        raise PluginError(f"{value!r} is neither a tensor nor numbers")
    array = np.asarray(value, dtype)
    is_python = dtype is None and not isinstance(value, (np.ndarray, np.generic))
    array = array.astype(F32) if is_python and array.dtype.kind == "f" else array
    return RECORDER.get().emit("Constant", [], {"value": array}, 1)[0]


def concatenate(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    return onnx("Concat", *tensors, axis=axis)


def is_number(x: Tensor) -> bool:
    return x._is_element or x.ndim == 0


def as_element(x: Tensor) -> Tensor:
    x._is_element = x.ndim > 0
    return x


def as_whole(x: Tensor) -> Tensor:
    """An element at all the values of its indices, as an ordinary tensor."""
    return RECORDER.get().emit("Identity", [x], {}, 1)[0]


def _picked(x: Tensor, keys: Sequence[Any]) -> Tensor:
    if not all(isinstance(key, (Tensor, int, np.integer)) for key in keys):
        raise PluginError("index tensors cannot be mixed with slices", hint="slice it first")
    indices = [key if isinstance(key, Tensor) else constant(key, I64) for key in keys]
    if any(index.dtype.kind not in "iu" for index in indices):
        raise PluginError("only integers can be indices", hint="choose with ops.where")
    is_element = any(index._is_element for index in indices)
    if is_element and (len(indices) != x.ndim or not all(map(is_number, indices))):
        raise PluginError(f"a loop's body reads one element, so give all {x.ndim} axes a number")
    indices = [as_whole(index).astype(I64) for index in indices]
    if len(indices) == 1:
        found = onnx("Gather", x, *indices)
    else:
        shape = onnx("Shape", functools.reduce(Tensor.__add__, indices))
        columns = (onnx("Expand", index, shape)[..., None] for index in indices)
        found = onnx("GatherND", x, concatenate(columns, -1))
    return as_element(found) if is_element else found


def _sliced(x: Tensor, keys: Sequence[Any]) -> Tensor:
    axis = 0
    for number, key in enumerate(keys):
        if key is Ellipsis:
            axis = x.ndim - sum(later is not None for later in keys[number + 1 :])
        elif key is None:
            x, axis = onnx("Unsqueeze", x, [axis]), axis + 1
        elif isinstance(key, slice):
            step = 1 if key.step is None else key.step
            first, last = (0, _END) if step > 0 else (_END, -_END)
            start = first if key.start is None else key.start
            stop = last if key.stop is None else key.stop
            x = onnx("Slice", x, vector_of([start]), vector_of([stop]), [axis], [step])
            axis += 1
        else:
            x = onnx("Gather", x, np.int64(key.__index__()), axis=axis)
    return x


def combined(operator: str, a: Operand, b: Operand) -> Tensor:
    return onnx(operator, *alike(a, b))


def alike(*operands: Operand) -> list[Tensor]:
    """Integers that meet floats become floats, so that sizes and indices can be computed with."""
    types = [x.dtype for x in operands if isinstance(x, Tensor)]
    floats = [*filter(is_float, types)]
    if not floats and any(np.asarray(x).dtype.kind == "f" for x in operands if not _is_tensor(x)):
        floats = [F32]
    dtype = (floats or types or [I64])[0]
    tensors = (x if isinstance(x, Tensor) else constant(x, dtype) for x in operands)
    return [x.astype(dtype) if floats and not is_float(x.dtype) else x for x in tensors]


def _is_tensor(x: Any) -> bool:
    return isinstance(x, Tensor)


def _divided(a: Operand, b: Operand) -> Tensor:
    return onnx("Div", *(x if is_float(x.dtype) else x.astype(F32) for x in alike(a, b)))


def _remainder(a: Operand, b: Operand) -> Tensor:
    x, y = alike(a, b)
    return x - onnx("Floor", x / y) * y if is_float(x.dtype) else onnx("Mod", x, y)


def _quotient(a: Operand, b: Operand) -> Tensor:
    x, y = alike(a, b)
    return onnx("Floor", x / y) if is_float(x.dtype) else onnx("Div", x - x % y, y)


def _unpacked(sizes: tuple[Any, ...]) -> Sequence[Any]:
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes


def vector_of(sizes: Sequence[Size]) -> Tensor:
    if not any(map(_is_tensor, sizes)):
        return constant(sizes, I64)
    return concatenate(x[None] if isinstance(x, Tensor) else constant([x], I64) for x in sizes)
