"""Kernels in the order that they run, and the buffers between them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from tempra.lowering.kernels import Kernel, LoopKernel, Store
from tempra.lowering.lazy import Lazy, stored_in, strides_of, typical_stride
from tempra.program.records import TensorLocation
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import Array, DType
from tempra.symbolic.types import Guard


class Schedule:
    def __init__(self, earlier: Schedule | None = None) -> None:
        """A stage's schedule shares literals and prepared weights with the `earlier` stages'."""
        self.kernels: list[Kernel] = []
        self.views: list[TensorLocation] = []
        self.guards: tuple[Guard, ...] = ()  # the kernels are safe only at sizes where these hold
        self.literals: dict[str, Array] = earlier.literals if earlier else {}
        self._numbers: Iterator[int] = earlier._numbers if earlier else itertools.count()
        self._stored: dict[Hashable, Lazy] = earlier._stored if earlier else {}
        self._restarts = 0

    def restart(self) -> list[Kernel]:
        """Take the kernels out, for a back end to add them again in forms of its own."""
        kernels, self.kernels, self._restarts = self.kernels, [], self._restarts + 1
        return kernels

    def add(self, kernel: Kernel) -> None:
        if 0 not in kernel.result.shape:
            self.kernels.append(kernel)

    def buffer(self, dtype: DType, size: Dim, *, constant: bool = False) -> Buffer:
        role = Role.PREPARED if constant else Role.ACTIVATION
        return Buffer(role, f"t{next(self._numbers)}", dtype, size)

    def literal(self, values: Array) -> Lazy:
        buffer = Buffer(Role.LITERAL, f"t{next(self._numbers)}", values.dtype, values.size)
        self.literals[buffer.name] = values
        return stored_in(buffer, values.shape)

    def store(
        self, lazy: Lazy, order: Sequence[int] | None = None, dtype: DType | None = None
    ) -> Lazy:
        """Compute a tensor into a new dense buffer, at load if it can be, and give a view of that.

        `order` lists the axes from the outermost in. By default it follows what the formula
        reads, and then an axis along which the value does not change takes no room.
        """
        lazy = replace(lazy, dtype=dtype or lazy.dtype)
        if order is None:
            varies = lazy.value.variables
            compact = tuple(axis.extent if axis in varies else 1 for axis in lazy.axes)
            if compact != lazy.shape:
                return self.store(replace(lazy, shape=compact)).broadcast_to(*lazy.shape)
            order = natural_order(lazy)
        key = replace(lazy, nodes=()), tuple(order), self._restarts, lazy.is_constant or self
        if key not in self._stored:
            buffer = self.buffer(lazy.dtype, dims.product(lazy.shape), constant=lazy.is_constant)
            strides = strides_of(lazy.shape, order)
            self.add(LoopKernel(Store.strided(buffer, strides, lazy)))
            self._stored[key] = stored_in(buffer, lazy.shape, strides)
        return self._stored[key]

    def dense(self, lazy: Lazy, dtype: DType) -> Lazy:
        """A tensor as a whole row-major buffer of that type, copied only if it is not one."""
        access = lazy.access
        if (
            access
            and access.dtype == dtype
            and lazy.value is stored_in(access.buffer, lazy.shape).value
        ):
            return lazy
        return self.store(lazy, range(len(lazy.shape)), dtype)


def natural_order(lazy: Lazy) -> tuple[int, ...]:
    """The order of axes in memory of the first activation that the formula reads in full."""
    axes = range(len(lazy.shape))
    moving = [axis for axis in axes if lazy.shape[axis] != 1]
    for load in lazy.loads:
        strides = {axis: typical_stride(load.offset, lazy.axes[axis]) for axis in moving}
        if not load.buffer.is_constant and all(strides.values()):
            return tuple(sorted(axes, key=lambda axis: -strides.get(axis, 0)))
    return tuple(axes)
