"""A compiled model, ready to run."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tempra.errors import DeviceError, InputError
from tempra.graph.dtypes import DType
from tempra.plan.container import write_atomically
from tempra.plan.engine_file import EngineFile
from tempra.plan.program import Port, Profile, Program
from tempra.runtime.context import Context, Executable
from tempra.runtime.devices import Device


@dataclass(frozen=True)
class Binding:
    """An input or an output. In `shape`, a string is a free dimension or a formula in them."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]


class Engine:
    """A compiled model on one device. Get one from `tempra.build` or `tempra.load`."""

    def __init__(
        self, file: EngineFile, program: Program, device: Device, threads: int | None
    ) -> None:
        self._file, self._program, self._device = file, program, device
        self._idle: list[Context] = []
        self._executable = (
            device.link(program, file.durable.weights, threads)
            if device.runs(program.target)
            else None
        )

    def __repr__(self) -> str:
        inputs, outputs = ([x.name for x in bindings] for bindings in (self.inputs, self.outputs))
        return f"<tempra.Engine {inputs} -> {outputs}, {self.precision} on {self.device}>"

    @property
    def inputs(self) -> tuple[Binding, ...]:
        return tuple(map(_binding, self._program.inputs))

    @property
    def outputs(self) -> tuple[Binding, ...]:
        return tuple(map(_binding, self._program.outputs))

    @property
    def device(self) -> str:
        return str(self._device)

    @property
    def precision(self) -> str:
        return self._file.durable.settings.precision

    @property
    def profiles(self) -> tuple[Profile, ...]:
        """For each profile, (min, opt, max) of every free dimension. A max of None is no limit."""
        return tuple(map(dict, self._program.profiles))

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Run on a mapping from input names to arrays, from any thread, at a shape of any profile.

        The results are the caller's to keep, in the model's order. They are NumPy arrays, unless
        some input is on the GPU: then they stay there, as tensors with `__dlpack__`.
        """
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._linked().context(range(len(self._program.profiles)))
        try:
            return context.run(feeds)
        finally:
            self._idle.append(context)

    def context(self, profile: int = 0) -> Context:
        """A context of the caller's own, which takes the shapes of one profile."""
        if profile not in (numbers := range(len(self._program.profiles))):
            raise InputError(
                f"the engine has no profile {profile!r}", hint=f"choose from {[*numbers]}"
            )
        return self._linked().context([profile])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the engine to one file, which needs neither the model nor its weights again."""
        write_atomically(path, self._file.pieces())

    def _linked(self) -> Executable:
        if self._executable is None:
            raise DeviceError(
                f"the engine was built for {self._program.target.name}, which this machine is not",
                hint="save it and load it there, or build it without `target`",
            )
        return self._executable


def check_threads(threads: int | None) -> None:
    if threads is not None and not (isinstance(threads, int) and threads >= 1):
        raise InputError(f"threads must be a whole number from 1 up, not {threads!r}")


def _binding(port: Port) -> Binding:
    shape = tuple(dim if isinstance(dim, int) else str(dim) for dim in port.shape)
    return Binding(port.buffer.name, port.buffer.dtype, shape)
