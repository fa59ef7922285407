"""A plugin's own Triton kernels, as steps that run like those of the generated ones."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tempra.backends.cuda.targets import Architecture, architecture_of
from tempra.backends.cuda.triton import adapter
from tempra.plugins.failures import PluginError, blaming
from tempra.plugins.specs import KernelLaunch, Spec
from tempra.plugins.tensors import DimensionExpr, dim_of
from tempra.program.records import EntryPoint, Launch, Port, Step, Target
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import DType, short_name
from tempra.symbolic.types import Guard

MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_TYPES = {"bool": "u1", "f16": "fp16", "f32": "fp32", "f64": "fp64", "bfloat16": "bf16"}
_TYPES |= {"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}


@dataclass
class _Bound:
    """A kernel's parameters: the type of each, and the arguments of a run or those compiled in."""

    kernel: Any
    options: dict[str, Any]  # Triton's
    types: dict[str, str] = field(default_factory=dict)
    arguments: list[Buffer | Dim] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)
    integers: dict[str, Dim] = field(default_factory=dict)


def compile_launches(
    node: str,
    launches: Sequence[KernelLaunch],
    ports: Mapping[Spec, Port],
    target: Target,
    binaries: list[bytes],
) -> tuple[tuple[Step, ...], tuple[Guard, ...]]:
    """The kernels' code is added to `binaries`."""
    steps, guards = [], []
    for call in launches:
        with blaming("binding the kernel's arguments"):
            bound = _bound(call, ports)
        (x, y, z), arguments, variants = call.grid, tuple(bound.arguments), []
        blocks = x * dims.is_at_most(1, y) * dims.is_at_most(1, z)
        for when, multiples in _alignments(bound.integers).items():
            binary, details = _compiled(bound, multiples, architecture_of(target.name))
            if binary not in binaries:
                binaries.append(binary)
            function = EntryPoint(binaries.index(binary), **details)
            variants.append(
                Launch(function, arguments, blocks, when, tactic=function.name, layers=(y, z))
            )
        steps.append(Step("plugin", (node,), tuple(variants)))
        fits = dims.product(map(dims.is_at_most, call.grid, MOST_BLOCKS))
        guards.append(Guard(fits, node, "a grid of {} exceeds {}", (call.grid, MOST_BLOCKS)))
    return tuple(steps), tuple(guards)


def _alignments(integers: Mapping[str, Dim]) -> dict[Dim, list[str]]:
    """Conditions, and the integers that 16 divides under each: at the optimum, and then always.

    Without that promise, a masked load cannot be a vector.
    """
    usually = [name for name, size in integers.items() if dims.typical(size) % 16 == 0]
    always = [name for name in usually if integers[name] % 16 == 0]
    when = dims.product(dims.is_equal(integers[name] % 16, 0) for name in usually)
    return {when: usually} | {1: always}


def _bound(call: KernelLaunch, ports: Mapping[Spec, Port]) -> _Bound:
    if not hasattr(call.kernel, "arg_names") or hasattr(call.kernel, "configs"):
        raise PluginError("`launch` takes a function under @triton.jit, with no other decorator")
    signature = inspect.signature(call.kernel.fn)
    named = {k: v for k, v in call.keywords.items() if k in signature.parameters}
    bound = _Bound(call.kernel, {k: v for k, v in call.keywords.items() if k not in named})
    (matched := signature.bind(*call.arguments, **named)).apply_defaults()
    for name, given in matched.arguments.items():
        is_constant = "constexpr" in str(signature.parameters[name].annotation)
        if is_constant and isinstance(given, (Spec, DimensionExpr)):
            raise PluginError(f"the kernel's {name} is a constexpr, and {given} varies")
        if is_constant or given is None:
            bound.types[name], bound.constants[name] = "constexpr", given
        elif isinstance(given, Spec):
            bound.types[name] = "*" + _type_name(given.dtype)
            bound.arguments.append(ports[given].buffer)
        elif isinstance(given, (float, np.floating)):  # a word holds its bits
            bound.types[name] = "fp32"
            bound.arguments.append(int(np.float32(given).view(np.uint32)))
        else:
            low, high = dims.bounds(size := dim_of(given))
            bound.types[name] = "i32" if low >= -(2**31) and high < 2**31 else "i64"
            bound.integers[name] = size
            bound.arguments.append(size)
    return bound


def _compiled(
    bound: _Bound, multiples: Sequence[str], gpu: Architecture
) -> tuple[bytes, dict[str, Any]]:
    if type(bound.kernel).__name__ == "InterpretedFunction":
        raise PluginError("its kernel cannot be compiled while TRITON_INTERPRET is set")
    with blaming("compiling the plugin's kernel"):
        built = adapter.compile_function(
            bound.kernel, bound.types, bound.constants, bound.options, gpu.number, multiples
        )
        binary, meta = adapter.binary_of(built), built.metadata
    if unknown := [name for name in bound.options if not hasattr(meta, name)]:
        raise PluginError(f"{unknown[0]} is neither a parameter of its kernel nor Triton's option")
    if meta.global_scratch_size or meta.num_ctas != 1 or meta.launch_cooperative_grid:
        raise PluginError(
            "its kernel cannot use tensor descriptors, clusters or a cooperative grid"
        )
    if meta.shared > gpu.shared_bytes:
        raise PluginError(
            f"its kernel needs {meta.shared:,} bytes of shared memory, which is too much"
        )
    return binary, adapter.launch_details(built)


def _type_name(dtype: DType) -> str:
    return _TYPES.get(short_name(dtype), short_name(dtype))
