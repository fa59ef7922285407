"""How much memory a context needs at most, worked out from its program alone."""

from __future__ import annotations

from tempra.errors import ShapeError
from tempra.program.records import STATUS, Profile, Program, buffers_of
from tempra.runtime.execution.shapes import Sizes, aligned, arrange
from tempra.symbolic.buffer import Role


def arena_bytes(program: Program, profile: Profile) -> int | None:
    """For the activations at the profile's largest shapes, unless those have no bound."""
    try:
        return max((arrange(x.placements, _largest(profile))[1] for x in program.stages), default=0)
    except (KeyError, ShapeError):
        return None


def context_bytes(program: Program, profile: Profile, threads: int) -> int | None:
    """The activations, each thread's scratch space on a CPU, and the kernels' own on a GPU."""
    steps, sizes = program.code.steps, _largest(profile)
    if (arena := arena_bytes(program, profile)) is None or program.script:
        return None  # the tensors between stages come and go with the data
    try:
        workspace = max((sizes(x.workspace) for step in steps for x in step.launches), default=0)
    except KeyError:
        return None
    state = (b for b in buffers_of(steps) if b.role is Role.STATE and b != STATUS)
    return arena + threads * aligned(workspace) + sum(aligned(sizes.bytes(b)) for b in state)


def _largest(profile: Profile) -> Sizes:
    return Sizes({name: high for name, (_, _, high) in profile.items() if high is not None})
