"""The deployment summary: what an engine is, and what it needs."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

from tempra.errors import InputError
from tempra.program.engine_file import EngineFile
from tempra.program.records import Program
from tempra.runtime.execution.footprint import context_bytes
from tempra.runtime.execution.streaming import Residency, streamable_bytes

_SPARE = 0.1  # the part of the free memory that an automatic budget leaves alone


@dataclass(frozen=True)
class Summary:
    """Plain numbers and text, so it outlives its engine. `dataclasses.asdict` gives its JSON.

    The memory sizes are those of one context, at a profile's largest shapes. A size that has no
    bound reads 0, and counts as a diagnostic.
    """

    engine_name: str
    profile_index: int
    io_tensor_count: int
    layer_count: int  # kernels
    optimization_profile_count: int
    auxiliary_stream_count: int
    is_refittable: bool
    device_memory_size_in_bytes: int  # the most for any profile
    device_memory_size_v2_in_bytes: int  # with the scratch memory for weight streaming
    profile_device_memory_size_in_bytes: int
    profile_device_memory_size_v2_in_bytes: int
    streamable_weights_size_in_bytes: int  # as kernels read them
    weight_streaming_budget_v2_in_bytes: int
    weight_streaming_automatic_budget_in_bytes: int
    weight_streaming_scratch_memory_size_in_bytes: int
    total_weights_size_in_bytes: int  # as the file stores them
    stripped_weights_size_in_bytes: int
    copied_tensor_count: int
    copied_tensor_count_matches_reported_io_tensor_count: bool
    copied_profile_tensor_value_count: int
    diagnostic_count: int
    pointer_free_copied_summary: bool = True
    can_promote_runtime_proof: bool = False  # a summary does not show that the engine has run
    can_delete_deferred_record: bool = False

    def __str__(self) -> str:
        return (
            f"{' '.join(self.engine_name.split())} profile={self.profile_index}"
            f" io={self.io_tensor_count}/{self.copied_tensor_count} layers={self.layer_count}"
            f" profiles={self.optimization_profile_count}"
            f" memory={self.device_memory_size_v2_in_bytes}"
            f" profileMemory={self.profile_device_memory_size_v2_in_bytes}"
            f" profileTensorValues={self.copied_profile_tensor_value_count}"
            f" diagnostics={self.diagnostic_count} RuntimeProof={self.can_promote_runtime_proof}"
        )


def summarize(
    file: EngineFile,
    program: Program,
    profile: int = 0,
    *,
    threads: int = 1,
    budget: int | None = None,
    free_bytes: int | None = None,
) -> Summary:
    """It runs none of the program's code. `free_bytes` is what the device has for the engine."""
    import onnx

    check_profile(program, profile)
    durable, residency = file.durable, Residency.of(program, budget)
    sizes = _context_sizes(program, threads)
    own, most = sizes[profile], None if None in sizes else max(filter(None, sizes), default=0)
    scratch = residency.scratch_bytes
    streamable, ports = streamable_bytes(program), len(program.inputs) + len(program.outputs)
    return Summary(
        engine_name=onnx.load_from_string(durable.model).graph.name,
        profile_index=int(profile),
        io_tensor_count=ports,
        layer_count=len(program.code.steps),
        optimization_profile_count=len(program.profiles),
        auxiliary_stream_count=int(scratch > 0 and program.target.device == "cuda"),
        is_refittable=bool(durable.weights.keys() - program.pinned),
        device_memory_size_in_bytes=most or 0,
        device_memory_size_v2_in_bytes=0 if most is None else most + scratch,
        profile_device_memory_size_in_bytes=own or 0,
        profile_device_memory_size_v2_in_bytes=0 if own is None else own + scratch,
        streamable_weights_size_in_bytes=streamable,
        weight_streaming_budget_v2_in_bytes=residency.budget,
        weight_streaming_automatic_budget_in_bytes=streamable
        if free_bytes is None
        else automatic_budget(program, threads, free_bytes),
        weight_streaming_scratch_memory_size_in_bytes=scratch,
        total_weights_size_in_bytes=sum(x.nbytes for x in durable.weights.values()),
        stripped_weights_size_in_bytes=sum(durable.weights[x].nbytes for x in durable.missing),
        copied_tensor_count=ports,
        copied_tensor_count_matches_reported_io_tensor_count=True,
        copied_profile_tensor_value_count=ports,
        diagnostic_count=2 * (own is None) + 2 * (most is None),
    )


def automatic_budget(program: Program, threads: int, free_bytes: int) -> int:
    """As many of the weights as fit beside one context."""
    context = max(filter(None, _context_sizes(program, threads)), default=0)
    room, weights = int(free_bytes * (1 - _SPARE)) - context, streamable_bytes(program)
    return weights if room >= weights else max(room - Residency.of(program, 0).scratch_bytes, 0)


def check_profile(program: Program, profile: int) -> None:
    numbers = range(len(program.profiles))
    if not isinstance(profile, Integral) or profile not in numbers:
        raise InputError(f"the engine has no profile {profile!r}", hint=f"choose from {[*numbers]}")


def _context_sizes(program: Program, threads: int) -> list[int | None]:
    return [context_bytes(program, profile, threads) for profile in program.profiles]
