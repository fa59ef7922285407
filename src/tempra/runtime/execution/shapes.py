"""From the inputs' shapes to everything that depends on them, checked before any kernel runs."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

from tempra.errors import InputError, ShapeError
from tempra.program.records import (
    ALIGNMENT,
    CAPACITY,
    Launch,
    Placement,
    Port,
    Profile,
    Program,
    Stage,
    Step,
)
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.types import Guard

MOST_BYTES = 2**46  # of one tensor


class Sizes:
    """The values of a program's dimensions in one run."""

    def __init__(self, symbols: dict[str, int]) -> None:
        self.symbols = symbols = {CAPACITY.name: 0, **symbols}
        self._size_of: Callable[[dims.Symbol], int] = lambda symbol: symbols[symbol.name]
        self._known: dict[dims.Atom | dims.Expr, int] = {}
        self._shapes: dict[Shape, tuple[int, ...]] = {}

    def __call__(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        return self._known.get(dim) or dims.evaluate(dim, self._size_of, self._known)

    def shape(self, shape: Shape) -> tuple[int, ...]:
        if (known := self._shapes.get(shape)) is None:
            known = self._shapes[shape] = tuple(map(self, shape))
        return known

    def bytes(self, buffer: Buffer) -> int:
        return self(buffer.size) * buffer.dtype.itemsize

    def launches(self, steps: Sequence[Step]) -> list[Launch]:
        """For each step that has work at these sizes, the launch that does it."""
        return [launch for step in steps if (launch := self.launch(step))]

    def launch(self, step: Step) -> Launch | None:
        for launch in step.launches:
            if self(launch.when):
                return launch if self(launch.blocks) > 0 else None
        raise AssertionError("a step's last launch takes every shape")


def bind_inputs(
    program: Program,
    profiles: Sequence[int],
    shapes: Sequence[tuple[int, ...]],
    ports: Sequence[Port] | None = None,
) -> Sizes:
    """Check the inputs' shapes against each other, and against one of some profiles.

    The shapes may be those of just some `ports`.
    """
    ports, symbols = program.inputs if ports is None else ports, dict[str, int]()
    for port, shape in zip(ports, shapes, strict=True):
        if len(shape) != len(port.shape):
            raise _wrong_shape(port, shape, f"give it rank {len(port.shape)}")
        for axis, dim in enumerate(port.shape):
            if isinstance(dim, int):
                if shape[axis] != dim:
                    raise _wrong_shape(port, shape, f"axis {axis} must have size {dim}")
            elif symbols.setdefault(name := str(dim), shape[axis]) != shape[axis]:
                raise ShapeError(
                    f"{_source(port, shape, axis)}, but {_sources(ports, shapes)[name]}",
                    hint="they must agree; "
                    "if one is meant to broadcast, name them apart with build's input_shapes",
                )
    check_profiles(program, profiles, sizes := Sizes(symbols), shapes, ports)
    return sizes


def check_profiles(
    program: Program,
    profiles: Sequence[int],
    sizes: Sizes,
    shapes: Sequence[tuple[int, ...]] = (),
    ports: Sequence[Port] = (),
) -> None:
    """With the `shapes` of some input `ports`, the error names the input from which a size came."""
    misfits = [_misfit(program.profiles[number], sizes) for number in profiles]
    if None not in misfits:
        outside = dict(zip(profiles, misfits, strict=True))
        raise _outside_profiles(program, outside, sizes, _sources(ports, shapes))


def check_guards(program: Program, guards: Sequence[Guard], sizes: Sizes) -> None:
    for guard in guards:
        if not sizes(guard.holds):
            message = guard.message.format(*(list(sizes.shape(shape)) for shape in guard.shapes))
            given = listed_sizes(sizes, program.profiles[0])
            raise ShapeError(f"{guard.node}: {message}", hint=given and f"the inputs have {given}")


def check_stage(program: Program, stage: Stage, sizes: Sizes) -> None:
    check_guards(program, stage.guards, sizes)
    for port in stage.outputs:
        if sizes.bytes(port.buffer) > MOST_BYTES:
            raise ShapeError(f"output {port.buffer.name!r} is too large with {listed_sizes(sizes)}")


def arrange(placements: Sequence[Placement], sizes: Sizes) -> tuple[dict[Buffer, int], int]:
    """The offset of each activation in the arena, and the arena's size."""
    offsets: dict[Buffer, int] = {}
    ends: list[int] = []
    for placement in placements:
        offsets[placement.buffer] = start = max(map(ends.__getitem__, placement.above), default=0)
        ends.append(start + aligned(sizes.bytes(placement.buffer)))
    if (size := max(ends, default=0)) > MOST_BYTES:
        raise ShapeError(f"the activations are too large with {listed_sizes(sizes)}")
    return offsets, size


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def fault_error(program: Program, sizes: Sizes, code: int, value: int) -> InputError:
    """The error for what a failed check wrote to the status buffer."""
    fault = program.code.faults[code - 1]
    return InputError(
        f"{fault.node}: {fault.message.format(value=value, limit=sizes(fault.limit))}"
    )


def _wrong_shape(port: Port, shape: tuple[int, ...], hint: str) -> ShapeError:
    name, taken = port.buffer.name, list(port.shape)
    return ShapeError(
        f"input {name!r} has shape {list(shape)}, but the model takes {taken}", hint=hint
    )


def _source(port: Port, shape: tuple[int, ...], axis: int) -> str:
    return f"input {port.buffer.name!r} has {port.shape[axis]} = {shape[axis]} (axis {axis})"


def _sources(ports: Sequence[Port], shapes: Sequence[tuple[int, ...]]) -> dict[str, str]:
    """For each free dimension, words that say where it first got its size."""
    sources: dict[str, str] = {}
    for port, shape in zip(ports, shapes, strict=False):
        for axis, dim in enumerate(port.shape[: len(shape)]):
            sources.setdefault(str(dim), _source(port, shape, axis))
    return sources


def _misfit(profile: Profile, sizes: Sizes) -> str | None:
    """The name of a dimension that lies outside a profile, if one does."""
    for name, (low, _, high) in profile.items():
        size = sizes.symbols.get(name, low)  # an input's elements are read after its shape
        if size < low or (high is not None and size > high):
            return name
    return None


def _outside_profiles(
    program: Program, misfits: dict[int, str | None], sizes: Sizes, sources: dict[str, str]
) -> ShapeError:
    lines = []
    for number, name in misfits.items():
        assert name is not None
        low, _, high = program.profiles[number][name]
        span = f"{low} or more" if high is None else f"{low} to {high}"
        source = sources.get(name, f"the inputs have {name} = {sizes.symbols[name]}")
        lines.append(f"{source}, but profile {number} was built for {span}")
    fitting = [n for n, profile in enumerate(program.profiles) if _misfit(profile, sizes) is None]
    if fitting:
        return ShapeError("\n".join(lines), hint=f"use engine.context(profile={fitting[0]})")
    return ShapeError(
        "\n".join(lines), hint=f"rebuild with a profile that includes {listed_sizes(sizes)}"
    )


def listed_sizes(sizes: Sizes, names: Container[str] | None = None) -> str:
    pairs = (pair for pair in sizes.symbols.items() if pair[0] != CAPACITY.name)
    return ", ".join(f"{name} = {size}" for name, size in pairs if names is None or name in names)
