"""One caller's means to run a program's stages: an arena, and launches kept ready by size."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tempra.errors import ShapeError
from tempra.program.records import Program
from tempra.runtime.devices import CPU
from tempra.runtime.execution.probe import Probe
from tempra.runtime.execution.shapes import Sizes, arrange, check_stage
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dtypes import Array, DType

MOST_SHAPES = 64  # that one context keeps launches ready for, for each stage
WHOLE = slice(None)

# Queues a stage's kernels. It takes the address of each input and output, round after round.
Start: TypeAlias = Callable[[Sequence[int]], None]


@dataclass(frozen=True)
class Plan:
    """Everything about a stage that follows from its sizes."""

    sizes: Sizes
    output_shapes: tuple[tuple[int, ...], ...]
    port_bytes: list[int]
    start: Start


@dataclass(slots=True)
class TensorHandle:
    """A row-major tensor that a script holds. It stays at its address while `owner` lives."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    owner: object
    host: Array | None = None  # the same elements, if the host has them


class Runner(ABC):
    probe: Probe | None = None
    device = CPU

    def __init__(self, program: Program, given_bytes: int | None = None) -> None:
        """`given_bytes` is the size of an arena that the caller has supplied."""
        self.program, self._is_arena_given = program, given_bytes is not None
        self.plans: dict[Hashable, Plan] = {}
        self._arena_size = given_bytes or 0

    def plan(self, key: Hashable, stage: int, sizes: Sizes, rounds: int = 1) -> Plan:
        """Make a plan, and keep it in `plans`, from which the oldest is dropped."""
        steps = self.program.stages[stage]
        check_stage(self.program, steps, sizes)
        offsets, size = arrange(steps.placements, sizes)
        if size > self._arena_size and self._is_arena_given:
            raise ShapeError(
                f"at these shapes the context needs {size - self._arena_size:,} bytes more "
                "than the memory that it was given",
                hint="engine.summary(profile) has the size for a profile's largest shapes",
            )
        if size > self._arena_size:  # plans hold addresses in the old arena
            self.plans.clear()
            self._arena_size = 0
            self._arena_size = self._new_arena(size)
        if len(self.plans) >= MOST_SHAPES * len(self.program.stages):
            del self.plans[next(iter(self.plans))]
        self.plans[key] = Plan(
            sizes,
            tuple(sizes.shape(port.shape) for port in steps.outputs),
            [sizes.bytes(port.buffer) for port in steps.ports],
            self.probe.bound(self, stage, sizes, offsets, rounds)
            if self.probe
            else self._bound(stage, sizes, offsets, rounds),
        )
        return self.plans[key]

    @abstractmethod
    def _new_arena(self, size: int) -> int:
        """Replace the arena with one of at least that size, and give its size."""

    @abstractmethod
    def _bound(
        self, stage: int, sizes: Sizes, offsets: dict[Buffer, int], rounds: int, part: slice = WHOLE
    ) -> Start:
        """`offsets` are those of the activations in the arena. Only a probe asks for a `part`."""

    @property
    @abstractmethod
    def arena(self) -> int:
        """Its address."""

    @property
    def stream(self) -> int:
        """The CUDA stream on which work is queued."""
        return 0

    def timed(self, start: Start, addresses: Sequence[int]) -> float:
        """Run some steps, and give their seconds on the device."""
        began = time.perf_counter()
        start(addresses)
        return time.perf_counter() - began

    @abstractmethod
    def wait(self, sizes: Sizes) -> None:
        """Wait for what is queued, and raise the error of any check that failed in it."""

    # The tensors between stages

    @abstractmethod
    def empty(self, dtype: DType, shape: tuple[int, ...]) -> TensorHandle: ...

    @abstractmethod
    def upload(self, array: Array) -> TensorHandle: ...

    @abstractmethod
    def download(self, tensor: TensorHandle, sizes: Sizes) -> Array: ...

    @abstractmethod
    def copy_rows(self, target: Rows, source: Rows, count: int, size: int) -> None:
        """Queue a copy of `count` rows of `size` bytes."""


Rows: TypeAlias = tuple[int, int]  # the first row's address, and the bytes from one to the next
