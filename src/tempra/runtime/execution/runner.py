"""One caller's means to run a program's stages: an arena, and a cache of plans by shape."""

from __future__ import annotations

import ctypes
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from tempra.errors import DeviceError, ShapeError
from tempra.program.records import Program
from tempra.runtime.execution.arguments import WHOLE, ArgumentTable, StageLayout, tables_of
from tempra.runtime.execution.limits import Charge, MemoryLimit
from tempra.runtime.execution.shapes import Sizes, check_stage
from tempra.symbolic.dtypes import Array, DType

MOST_SHAPES = 64  # A context keeps the plans of this many shapes for each stage.
_DATA_FIELD = object.__basicsize__  # In NumPy's ABI, the pointer follows the object's header.
_word_at = ctypes.c_int64.from_address

# Queues a stage's kernels. It takes the address of each input and output, round after round.
Start: TypeAlias = Callable[[Sequence[int]], None]
# Runs a loop's rounds until its condition is false, and gives how many ran and whether it goes on.
# Each row of the table has a round's addresses: those of the ports of each stage in turn, and then
# that of the condition, or 0 if there is none.
RunRounds: TypeAlias = Callable[[Array], tuple[int, bool]]
Rows: TypeAlias = tuple[int, int]  # the first row's address, and the bytes from one to the next


class DeviceMemory(Protocol):
    """Memory that a device's kernels can address, for as long as this object lives."""

    @property
    def address(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


class Event(Protocol):
    """A point in a stream's work. It stays valid when that stream is destroyed."""

    stream: int

    def precede(self, stream: int) -> None:
        """Make what is queued on a stream from now on wait for the event."""

    def synchronize(self) -> None:
        """Wait for the event on the host."""

    def raise_fault(self) -> None:
        """Raise the error of a check that failed in the work before the event, if one did."""


@dataclass(slots=True)
class Plan:
    """A stage that is ready to run at certain sizes."""

    layout: StageLayout
    start: Start
    nbytes: int  # of the memory that a run of it takes


@dataclass(slots=True)
class TensorHandle:
    """A row-major tensor on a runner's device. It stays at its address while `owner` lives."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    owner: object
    host: Array | None = None  # the same elements, if the host has them
    charge: Charge | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


PortMemory: TypeAlias = Array | DeviceMemory | TensorHandle  # An array is in the host's memory.


class Runner(ABC):
    """Each driver has a subclass. Its device must be current in all calls."""

    is_idle = True  # Whatever was queued has been waited for.
    is_capturing = False  # The stream in use is being captured into the caller's CUDA graph.
    was_captured = False  # The caller may have a CUDA graph that uses this runner's memory.
    threads = 1  # that each have scratch space of their own
    limit: MemoryLimit | None = None  # of the run in progress
    instrument: Callable[[Runner, StageLayout, int], Start] | None = None  # a probe's `bind`

    def __init__(
        self,
        program: Program,
        tables: Sequence[ArgumentTable] = (),
        given_bytes: int | None = None,
    ) -> None:
        """`given_bytes` is the size of an arena that the caller has supplied."""
        self.program, self.tables = program, tables or tables_of(program)
        self.plans: dict[Hashable, Plan] = {}  # the least recently used first
        self.peak_bytes = 0  # of the largest plan so far, whose memory the runner may still hold
        self.recent_bytes = 0  # the same, since someone last set this to 0
        self._is_arena_given, self._arena_size = given_bytes is not None, given_bytes or 0

    # Plans

    def cached_plan(self, key: Hashable) -> Plan | None:
        if plan := self.plans.pop(key, None):
            self.plans[key] = plan
            if plan.nbytes > self.recent_bytes:
                self.recent_bytes = plan.nbytes
            if self.limit:
                self.limit.require(plan.layout.output_bytes, plan.layout.inner_bytes(self.threads))
        return plan

    def new_plan(self, key: Hashable, stage: int, sizes: Sizes, rounds: int = 1) -> Plan:
        return self._planned(key, checked_layout(self.program, self.tables[stage], sizes), rounds)

    def resized_plan(self, sizes: Sizes, unwanted: Collection[int] = ()) -> Plan:
        """For sizes that will not return, such as a decoder's: the last such plan is changed.

        It stops as soon as only the `unwanted` outputs are left to write.
        """
        layout = checked_layout(self.program, self.tables[0], sizes)
        layout = layout.without(unwanted) if unwanted else layout
        return self._planned(("resized", layout.launches), layout, 1)

    def _planned(self, key: Hashable, layout: StageLayout, rounds: int) -> Plan:
        inner, outputs = layout.inner_bytes(self.threads), layout.output_bytes
        if self.limit:
            self.limit.require(outputs, inner)
        if layout.arena_bytes > self._arena_size:
            self._grow(layout.arena_bytes)
        earlier = self.plans.pop(key, None)
        if len(self.plans) >= MOST_SHAPES * len(self.tables):
            del self.plans[next(iter(self.plans))]
        self.peak_bytes = max(self.peak_bytes, inner + outputs)
        self.recent_bytes = max(self.recent_bytes, inner + outputs)
        if self.instrument:
            start = self.instrument(self, layout, rounds)
        else:
            start = self.rebind(earlier.start, layout) if earlier else self.bind(layout, rounds)
        plan = self.plans[key] = Plan(layout, start, inner + outputs)
        return plan

    def _grow(self, size: int) -> None:
        if self._is_arena_given:
            raise ShapeError(
                f"at these shapes the context needs {size - self._arena_size:,} bytes more "
                "than the memory that it was given",
                hint="engine.summary(profile) has the size for a profile's largest shapes",
            )
        self.plans.clear()  # They hold addresses in the old arena.
        self._arena_size = 0  # It stays so if there is no memory for the new one.
        self._arena_size = self._new_arena(size)

    @abstractmethod
    def _new_arena(self, size: int) -> int:
        """Replace the arena with one of at least that size, and give its size."""

    @property
    @abstractmethod
    def arena(self) -> int:
        """Its address."""

    @abstractmethod
    def bind(self, layout: StageLayout, rounds: int, part: slice = WHOLE) -> Start:
        """Only a probe asks for a `part` of the steps."""

    def rebind(self, start: Start, layout: StageLayout) -> Start:
        """Like `bind`, for the same launches as `start` has. It may change that and give it."""
        return self.bind(layout, 1)

    def bind_loop(self, layouts: Sequence[StageLayout]) -> RunRounds | None:
        """The stages of a loop's body, if this runner can repeat them in native code."""
        return None

    @abstractmethod
    def launch(self, plan: Plan, tensors: Sequence[PortMemory]) -> None:
        """Queue a plan on its inputs and outputs."""

    def launch_among(
        self, plan: Plan, addresses: list[int], tensors: Iterable[tuple[int, PortMemory]]
    ) -> None:
        """The same, with only some ports' tensors. The others have their `addresses` already."""
        for number, tensor in tensors:
            addresses[number] = address_of(tensor)
        plan.start(addresses)

    # Streams. A device without them has done its work by the time that it is queued.

    @property
    def stream(self) -> int:
        """The CUDA stream on which work is queued."""
        return 0

    @property
    def own_stream(self) -> int:
        return 0

    def use(self, stream: int | None) -> None:  # noqa: B027 - a default
        """Queue what follows on a stream, by default the runner's own, after all earlier work.

        If a check has failed in earlier work that nobody waited for, its error is raised.
        """

    def follow(self, stream: int) -> None:  # noqa: B027 - a default
        """Make what is queued from now on wait for the work that another stream has by now."""

    def mark(self, sizes: Sizes) -> Event | None:
        """An event after the work so far, which nobody will wait for now. A capture has none."""
        return None

    def wait(self, sizes: Sizes | None = None) -> None:  # noqa: B027 - a default
        """Wait for what is queued, and raise the error of any check that failed in it."""

    @property
    def has_fault(self) -> bool:
        """Whether a check has failed by now, in work that nobody has waited for."""
        return False

    def timed(self, start: Start, addresses: Sequence[int]) -> float:
        """Run some steps, and give their seconds on the device."""
        began = time.perf_counter()
        start(addresses)
        return time.perf_counter() - began

    # The tensors between stages

    def empty(self, dtype: DType, shape: tuple[int, ...]) -> TensorHandle:
        if not self.limit:
            return self.allocate(dtype, shape)
        self.limit.require(size := math.prod(shape) * dtype.itemsize)
        tensor = self.allocate(dtype, shape)
        tensor.charge = Charge(self.limit, size)
        return tensor

    @abstractmethod
    def allocate(self, dtype: DType, shape: tuple[int, ...]) -> TensorHandle:
        """Like `empty`, for memory that a limit has counted already."""

    @abstractmethod
    def upload(self, array: Array) -> TensorHandle: ...

    @abstractmethod
    def download(self, tensor: TensorHandle, sizes: Sizes) -> Array: ...

    @abstractmethod
    def copy_rows(self, target: Rows, source: Rows, count: int, size: int) -> None:
        """Queue a copy of `count` rows of `size` bytes."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy. Either address may also be the host's."""


def address_of(tensor: PortMemory) -> int:
    """For an array it is `array.ctypes.data`, in a tenth of the time."""
    if isinstance(tensor, np.ndarray):
        return _word_at(id(tensor) + _DATA_FIELD).value
    return tensor.address


def new_array(dtype: DType, shape: tuple[int, ...], purpose: str) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise out_of_memory(math.prod(shape) * dtype.itemsize, purpose) from error


def out_of_memory(size: int, purpose: str) -> DeviceError:
    return DeviceError(f"there is not enough memory for {purpose}: {size:,} bytes are needed")


def checked_layout(program: Program, table: ArgumentTable, sizes: Sizes) -> StageLayout:
    return table.layout(sizes, lambda: check_stage(program, program.stages[table.stage], sizes))
