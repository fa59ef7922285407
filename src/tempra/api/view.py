"""What Tempra's own tools may see of an engine, beyond its public interface."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tempra.api.engine import Engine
from tempra.errors import InputError
from tempra.program.engine_file import Durable, EngineFile, StoredProgram
from tempra.program.records import Program
from tempra.program.settings import BuildSettings
from tempra.runtime.claims import share_of
from tempra.runtime.devices import Device
from tempra.runtime.execution.probe import Probe


class EngineView:
    """A read-only view of an engine. It follows refits, and nothing in it changes the engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def program(self) -> Program:
        """The program that the engine runs."""
        return self._engine._program

    @property
    def file(self) -> EngineFile:
        """What `engine.save` would write."""
        return self._engine._file

    @property
    def durable(self) -> Durable:
        return self.file.durable

    @property
    def settings(self) -> BuildSettings:
        return self.file.durable.settings

    @property
    def device(self) -> Device:
        return self._engine._device

    @property
    def threads(self) -> int:
        """The most CPU threads that one run uses."""
        return self._engine._most_threads()

    def check_runnable(self) -> None:
        """Raise the reason if the engine lacks weights, or is for another machine."""
        self._engine._linked()

    def probed(self, probe: Probe) -> Callable[..., dict[str, Any]]:
        """A function like `context.run`, on a context of its own that reports to the probe."""
        engine = self._engine
        if probe.after_step and engine._residency.streamed:
            raise InputError(
                "kernels cannot run one at a time while weights are streamed",
                hint="leave out the weight budget",
            )
        context = engine._linked().executable.context(engine._profiles, share_of(self.device))
        context.attach(probe)
        return context.run

    def with_program(self, durable: Durable, program: Program) -> Engine:
        """Another engine, on the same device and with the same number of threads."""
        file = EngineFile(durable, (StoredProgram.of(program),))
        return Engine(file, program, self.device, self._engine._threads)
