"""Runs in which axes of one name differ, although the engine was compiled to keep them equal.

An engine takes a name at its word where that gains speed, as in a broadcast, which would also allow
one of the sizes to be 1. Code that allows for both is slower, so it is compiled only when a run
needs it, as a second engine whose axes are all apart.
"""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from tempra.api import programs
from tempra.errors import Error
from tempra.program.engine_file import EngineFile
from tempra.program.records import Port, Program
from tempra.runtime.devices import Device
from tempra.runtime.forks import reset_after_fork
from tempra.symbolic.interning import cached_property
from tempra.symbolic.types import declared_name

if TYPE_CHECKING:
    from tempra.api.engine import Engine
    from tempra.builder.untied import UntiedModel

log = logging.getLogger("tempra")


class UntiedEngine:
    """The second engine for one set of weights. `make` is given its file and its program."""

    def __init__(
        self,
        file: EngineFile,
        program: Program,
        device: Device,
        make: Callable[[EngineFile, Program], Engine],
    ) -> None:
        self._file, self._program, self._device, self._make = file, program, device, make
        self._engine: Engine | None = None
        self._lock = threading.Lock()
        reset_after_fork(self)

    def for_feeds(self, feeds: Mapping[str, Any]) -> Engine | None:
        """It is None, and nothing is compiled, unless only the names kept these from running."""
        ports = self._program.inputs
        shapes = {x.buffer.name: tuple(np.shape(feeds.get(x.buffer.name, 0))) for x in ports}
        if not _break_a_tie(ports, shapes):
            return None
        with self._lock:
            if self._model is None or not self._model.takes(shapes):
                return None
            if self._engine is None:
                log.warning(
                    "axes of one name have different sizes in %s; compiling a second engine for "
                    "such runs\n  build with input_shapes that name them apart to avoid this",
                    shapes,
                )
                file = EngineFile(self._model.durable, ())
                stored = programs.compiled(file, self._program.target, self._device)
                self._engine = self._make(file, stored.decoded())
            return self._engine

    @cached_property
    def _model(self) -> UntiedModel | None:
        from tempra.builder.untied import UntiedModel

        with suppress(Error):
            return UntiedModel(self._file.durable)
        return None

    def _after_fork(self) -> None:
        self._lock = threading.Lock()


def _break_a_tie(ports: Sequence[Port], shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether one dimension has two sizes, or a size of 1 could broadcast to its namesake's."""
    sizes, namesakes = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    for port in ports:
        for dim, size in zip(port.shape, shapes[port.buffer.name], strict=False):
            if not isinstance(dim, int):
                sizes[str(dim)].add(size)
                namesakes[declared_name(str(dim))].add(size)
    return any(len(x) > 1 for x in sizes.values()) or any({1} < x for x in namesakes.values())
