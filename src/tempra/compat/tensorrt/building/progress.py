"""A build's progress, as the nested phases that a monitor expects."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_WHOLE = "building"


class IProgressMonitor:
    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        pass

    def step_complete(self, phase_name: str, step: int) -> bool:
        """False cancels the build."""
        return True

    def phase_finish(self, phase_name: str) -> None:
        pass


@contextmanager
def monitored(monitor: IProgressMonitor | None) -> Iterator[Callable[[str, int, int], bool]]:
    """A callback for `tempra.build`. A phase whose length changes starts again."""
    listener, open_phases = monitor or IProgressMonitor(), list[tuple[str, int]]()

    def finish() -> None:
        while open_phases:
            listener.phase_finish(open_phases.pop()[0])

    def progress(phase: str, done: int, total: int) -> bool:
        if total and open_phases != [(phase, total)]:
            finish()
            open_phases.append((phase, total))
            listener.phase_start(phase, _WHOLE, total)
        return not (done and total) or listener.step_complete(phase, done - 1) is not False

    listener.phase_start(_WHOLE, None, 1)
    try:
        yield progress
    finally:
        finish()
        listener.phase_finish(_WHOLE)
