"""A plugin's own Triton kernels, as steps that run like those of the generated ones."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tempra.backends.cuda import triton_adapter
from tempra.backends.cuda.targets import ARCHITECTURES, Architecture
from tempra.graph import dims
from tempra.graph.buffer import Buffer
from tempra.graph.dims import Dim
from tempra.graph.dtypes import DType, short_name
from tempra.graph.types import Guard
from tempra.plan.program import Function, Launch, Port, Step, Target
from tempra.plugins.failures import PluginError, blaming
from tempra.plugins.specs import KernelLaunch, Spec
from tempra.plugins.tensors import DimensionExpr, dim_of

MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_TYPES = {"bool": "u1", "f16": "fp16", "f32": "fp32", "f64": "fp64", "bfloat16": "bf16"}
_TYPES |= {"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}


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
            types, arguments, constants, options = _bound(call, ports)
        binary, details = _compiled(
            call.kernel, types, constants, options, ARCHITECTURES[target.name]
        )
        if binary not in binaries:
            binaries.append(binary)
        x, y, z = call.grid
        blocks = x * dims.is_at_most(1, y) * dims.is_at_most(1, z)
        function = Function(binaries.index(binary), **details)
        launch = Launch(function, tuple(arguments), blocks, tactic=function.name, layers=(y, z))
        steps.append(Step("plugin", (node,), (launch,)))
        fits = dims.product(map(dims.is_at_most, call.grid, MOST_BLOCKS))
        guards.append(Guard(fits, node, "a grid of {} exceeds {}", (call.grid, MOST_BLOCKS)))
    return tuple(steps), tuple(guards)


def _bound(
    call: KernelLaunch, ports: Mapping[Spec, Port]
) -> tuple[dict[str, str], list[Buffer | Dim], dict[str, Any], dict[str, Any]]:
    """Each parameter's type, the arguments of a run, those compiled in, and Triton's options."""
    if not hasattr(call.kernel, "arg_names") or hasattr(call.kernel, "configs"):
        raise PluginError("`launch` takes a function under @triton.jit, with no other decorator")
    signature = inspect.signature(call.kernel.fn)
    options = {k: v for k, v in call.keywords.items() if k not in signature.parameters}
    named = {k: v for k, v in call.keywords.items() if k not in options}
    (bound := signature.bind(*call.arguments, **named)).apply_defaults()
    arguments: list[Buffer | Dim] = []
    types, constants = {}, {}
    for name, given in bound.arguments.items():
        is_constant = "constexpr" in str(signature.parameters[name].annotation)
        if is_constant and isinstance(given, (Spec, DimensionExpr)):
            raise PluginError(f"the kernel's {name} is a constexpr, and {given} varies")
        if is_constant or given is None:
            types[name], constants[name] = "constexpr", given
        elif isinstance(given, Spec):
            types[name] = "*" + _type_name(given.dtype)
            arguments.append(ports[given].buffer)
        elif isinstance(given, (float, np.floating)):  # a word holds its bits
            types[name] = "fp32"
            arguments.append(int(np.float32(given).view(np.uint32)))
        else:
            low, high = dims.bounds(size := dim_of(given))
            types[name] = "i32" if low >= -(2**31) and high < 2**31 else "i64"
            arguments.append(size)
    return types, arguments, constants, options


def _compiled(
    kernel: Any,
    types: dict[str, str],
    constants: dict[str, Any],
    options: dict[str, Any],
    gpu: Architecture,
) -> tuple[bytes, dict[str, Any]]:
    if type(kernel).__name__ == "InterpretedFunction":
        raise PluginError("its kernel cannot be compiled while TRITON_INTERPRET is set")
    with blaming("compiling the plugin's kernel"):
        built = triton_adapter.compile_function(kernel, types, constants, options, gpu.number)
        binary, meta = triton_adapter.binary_of(built), built.metadata
    if meta.global_scratch_size or meta.num_ctas != 1 or meta.launch_cooperative_grid:
        raise PluginError(
            "its kernel cannot use tensor descriptors, clusters or a cooperative grid"
        )
    if meta.shared > gpu.shared_bytes:
        raise PluginError(
            f"its kernel needs {meta.shared:,} bytes of shared memory, which is too much"
        )
    return binary, triton_adapter.launch_details(built)


def _type_name(dtype: DType) -> str:
    return _TYPES.get(short_name(dtype), short_name(dtype))
