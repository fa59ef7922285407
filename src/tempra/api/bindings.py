"""The descriptions of an engine's inputs, outputs and weights."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tempra.errors import InputError, choose_from
from tempra.program.records import Port, Program
from tempra.runtime.execution.shapes import Sizes, bind_inputs, check_stage
from tempra.runtime.tensors.feeds import in_order
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import DType


@dataclass(frozen=True)
class Binding:
    """In `shape`, a string is a free dimension or a formula in them."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]

    @property
    def nbytes(self) -> int | None:
        """None while some size is free."""
        sizes = [size for size in self.shape if isinstance(size, int)]
        return math.prod(sizes) * self.dtype.itemsize if len(sizes) == len(self.shape) else None


class Bindings(tuple[Binding, ...]):
    """A tuple in the model's order, which names can index too."""

    __slots__ = ()

    @staticmethod
    def of(ports: Iterable[Port], sizes: Sizes | None = None) -> Bindings:
        size = functools.partial(_size, sizes=sizes or Sizes({}))
        return Bindings(
            Binding(x.buffer.name, x.buffer.dtype, tuple(map(size, x.shape))) for x in ports
        )

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self.index(key) if isinstance(key, str) else key)

    def __contains__(self, key: object) -> bool:
        return any(key in (binding.name, binding) for binding in self)

    def index(self, key: Any, *span: Any) -> int:
        if not isinstance(key, str):
            return super().index(key, *span)
        if key not in (names := [binding.name for binding in self]):
            raise InputError(f"there is no tensor {key!r} here", hint=choose_from(key, names))
        return names.index(key, *span)


def input_shapes(program: Program, shapes: Mapping[str, Sequence[int]]) -> list[tuple[int, ...]]:
    """The caller's shapes, in the model's order."""
    try:
        return [tuple(map(operator.index, x)) for x in in_order(program.inputs, shapes)]
    except TypeError as error:
        raise InputError(f"each shape must be a sequence of whole numbers: {error}") from error


def outputs_at(program: Program, shapes: Mapping[str, Sequence[int]]) -> Bindings:
    sizes = bind_inputs(program, range(len(program.profiles)), input_shapes(program, shapes))
    if not program.script:
        check_stage(program, program.stages[0], sizes)
    return Bindings.of(program.outputs, sizes)


def _size(dim: Dim, sizes: Sizes) -> int | str:
    try:
        return sizes(dim)
    except KeyError:
        return str(dim)
