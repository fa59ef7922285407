"""The kernel graph: kernels, and the buffers through which they depend on each other."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tempra.lowering.formulas.lazy import Lazy, natural_order, stored_in, strides_of
from tempra.lowering.kernels import Kernel, LoopKernel, Store
from tempra.program.records import Cache
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim, Symbol
from tempra.symbolic.dtypes import Array, DType
from tempra.symbolic.types import Guard


@dataclass(frozen=True)
class SpecialCase:
    """Kernels that run instead of a stage's own when some dimensions have certain sizes."""

    sizes: Mapping[Symbol, int]
    kernels: tuple[Kernel, ...]

    @property
    def applies(self) -> Dim:
        return dims.product(dims.is_equal(symbol.dim, size) for symbol, size in self.sizes.items())


@dataclass(frozen=True)
class DeviceLengths:
    """Dimensions that a stage's first kernel stores in a buffer, and the others load."""

    buffer: Buffer
    symbols: tuple[Symbol, ...]


@dataclass(frozen=True)
class KernelGraph:
    """One stage of a model. Kernels are listed in an order that respects their dependencies."""

    kernels: tuple[Kernel, ...]
    tensors: Mapping[str, Lazy]  # the model's named tensors that reach memory, as views
    guards: tuple[Guard, ...]  # the kernels are safe only at sizes where these hold
    caches: tuple[Cache, ...] = ()
    special_case: SpecialCase | None = None
    lengths: DeviceLengths | None = None

    @cached_property
    def readers(self) -> Mapping[Buffer, Sequence[int]]:
        """The numbers of the kernels that read each buffer."""
        return _by_buffer(kernel.reads for kernel in self.kernels)

    @cached_property
    def writers(self) -> Mapping[Buffer, Sequence[int]]:
        return _by_buffer(kernel.writes for kernel in self.kernels)

    def with_kernels(self, kernels: Iterable[Kernel]) -> KernelGraph:
        return replace(self, kernels=tuple(kernels))

    def in_each_case(self, change: Callable[[Sequence[Kernel]], Iterable[Kernel]]) -> KernelGraph:
        """The same change to its own kernels, and to those of its special case."""
        special = self.special_case
        special = special and replace(special, kernels=tuple(change(special.kernels)))
        return replace(self, kernels=tuple(change(self.kernels)), special_case=special)

    def rewritten(
        self, shared: SharedBuffers, rewrite: Callable[[Kernel, KernelBuilder], None]
    ) -> KernelGraph:
        """A new graph of whatever `rewrite` adds to a builder for each of these kernels."""
        builder = KernelBuilder(shared)
        for kernel in self.kernels:
            rewrite(kernel, builder)
        return self.with_kernels(builder.kernels)

    def __str__(self) -> str:
        def listed(buffers: Iterable[Buffer]) -> str:
            return ", ".join(f"{x.role.value} {x.name!r} {x.dtype}[{x.size}]" for x in buffers)

        special = self.special_case.kernels if self.special_case else ()
        return "".join(
            f"{number}: {type(kernel).__name__} {list(kernel.result.shape)} {list(kernel.nodes)}\n"
            f"    reads {listed(kernel.reads)}\n    writes {listed(kernel.writes)}\n"
            for number, kernel in enumerate((*self.kernels, *special))
        )


@dataclass
class SharedBuffers:
    """What all the stages of a program share: buffers' names, literals and prepared weights."""

    numbers: Iterator[int] = field(default_factory=itertools.count)
    literals: dict[str, Array] = field(default_factory=dict)
    prepared: dict[Hashable, Lazy] = field(default_factory=dict)

    def for_next_pass(self) -> SharedBuffers:
        """What an earlier pass prepared may come later in the graph, so it is not used again."""
        return replace(self, prepared={})


class KernelBuilder:
    """Collects the kernels of one graph. A formula that is stored twice is computed once."""

    def __init__(self, shared: SharedBuffers | None = None) -> None:
        self.kernels: list[Kernel] = []
        self._shared = shared or SharedBuffers()
        self._activations: dict[Hashable, Lazy] = {}

    def add(self, kernel: Kernel) -> None:
        if 0 not in kernel.result.shape:
            self.kernels.append(kernel)

    def buffer(self, dtype: DType, size: Dim, *, constant: bool = False) -> Buffer:
        role = Role.PREPARED if constant else Role.ACTIVATION
        return Buffer(role, f"t{next(self._shared.numbers)}", dtype, size)

    def literal(self, values: Array) -> Lazy:
        buffer = Buffer(Role.LITERAL, f"t{next(self._shared.numbers)}", values.dtype, values.size)
        self._shared.literals[buffer.name] = values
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
            if compact != lazy.shape and 0 not in lazy.shape:  # An empty one has nothing to read.
                return self.store(replace(lazy, shape=compact)).broadcast_to(*lazy.shape)
            order = natural_order(lazy)
        known = self._shared.prepared if lazy.is_constant else self._activations
        if (key := (replace(lazy, nodes=()), tuple(order))) not in known:
            buffer = self.buffer(lazy.dtype, dims.product(lazy.shape), constant=lazy.is_constant)
            strides = strides_of(lazy.shape, order)
            self.add(LoopKernel(Store.strided(buffer, strides, lazy)))
            known[key] = stored_in(buffer, lazy.shape, strides)
        return known[key]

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


def _by_buffer(uses: Iterable[Iterable[Buffer]]) -> dict[Buffer, list[int]]:
    found: dict[Buffer, list[int]] = {}
    for number, buffers in enumerate(uses):
        for buffer in buffers:
            found.setdefault(buffer, []).append(number)
    return found
