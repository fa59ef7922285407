"""Kernels with other buffers in place of their own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, TypeVar

from tempra.lowering.kernels import Kernel, Store
from tempra.lowering.lazy import Lazy
from tempra.symbolic import scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.scalar import Load, Scalar

K = TypeVar("K", bound=Kernel)


def anonymous(kernel: K) -> tuple[K, dict[Buffer, Buffer]]:
    """A form shared by kernels that differ only in names, and what its buffers stand for."""
    stand_ins: dict[Buffer, Buffer] = {}

    def stand_in(buffer: Buffer) -> Buffer:
        return stand_ins.setdefault(
            buffer, Buffer(Role.INPUT, str(len(stand_ins)), buffer.dtype, 0)
        )

    form: K = _renamed(kernel, stand_in)
    return form, {new: old for old, new in stand_ins.items()}


def _renamed(item: Any, rename: Callable[[Buffer], Buffer]) -> Any:
    def change(part: Scalar) -> Scalar:
        if isinstance(part, Load):
            return scalar.load(rename(part.buffer), part.offset, part.mask)
        return part

    match item:
        case Buffer():
            return rename(item)
        case Lazy():
            return Lazy(item.shape, scalar.transform(item.value, change), item.dtype)
        case Kernel() | Store():
            return replace(
                item, **{f.name: _renamed(getattr(item, f.name), rename) for f in fields(item)}
            )
    return item
