"""Run a GPU engine's own kernels on the CPU, under Triton's interpreter.

The build is the real one, except that each binary is the kernel's source. Every access to memory
must fall inside one of the launch's buffers, and whatever is not written holds NaN.
"""

import ctypes
import functools
import json
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np

import tempra
from tempra.api.view import EngineView
from tempra.backends.cuda.triton import compiler
from tempra.backends.cuda.triton.adapter import define
from tempra.program.records import STATUS, TensorMap
from tempra.runtime.context import DeviceContext
from tempra.runtime.devices import CPU, Device
from tempra.runtime.drivers.cpu.runner import HostRunner
from tempra.runtime.execution.shapes import Sizes, fault_error
from tempra.symbolic.buffer import Buffer, Role


def _source_as_binary(pool, function, source):
    boxes = [
        (json.loads(kind[kind.index("[") : kind.index("]") + 1]), 0)
        for kind in source["types"]
        if kind.startswith("tensordesc")
    ]
    reply = {"cubin": json.dumps(source).encode(), "name": "kernel", "shared_bytes": 0}
    (job := Future()).set_result(reply | {"boxes": boxes})
    return job


class _NoCompiling(compiler.WorkerPool):
    submit = _source_as_binary


def build_sources(model, target="sm_90", **options):
    runs = Device.runs
    with (
        mock.patch.object(compiler, "WorkerPool", _NoCompiling),
        mock.patch.object(Device, "runs", lambda self, kind: self == CPU and runs(self, kind)),
    ):
        return tempra.build(model, target=target, **options)


class InterpretedEngine(HostRunner):
    def __init__(self, model, prepares=True, **options):
        view = EngineView(engine := build_sources(model, **options))
        super().__init__(program := view.program)
        self.engine, self.layer_precisions = engine, engine.layer_precisions
        self.sources = [json.loads(binary) for binary in program.code.binaries]
        self.constants = {STATUS: np.zeros(len(program.code.faults) + 2, np.int64)}
        stored = {Role.WEIGHT: view.durable.weights, Role.LITERAL: program.literals}
        for step in (*program.code.prepare, *program.code.steps):
            for buffer in step.buffers:
                if buffer.role in stored:
                    self.constants[buffer] = stored[buffer.role][buffer.name]
                elif buffer.role is Role.STATE:
                    self.constants.setdefault(
                        buffer, np.zeros(Sizes({})(buffer.size), buffer.dtype)
                    )
                elif buffer.is_constant:
                    self.constants[buffer] = _poison(Sizes({}).bytes(buffer))
        if prepares:
            self._execute(program.code.prepare, Sizes({}), self.constants)
        self._context = DeviceContext(CPU, self, range(len(program.profiles)))

    def run(self, feeds, outputs=None, state=None):
        if state is None:
            return self._context.run(feeds, outputs)
        return state._run(self._context, feeds, outputs, None, None)

    def state(self, capacity):
        return tempra.State(self.program, CPU, capacity, None)

    def bind(self, layout, rounds):
        stage, sizes, offsets = (
            self.program.stages[layout.table.stage],
            layout.sizes,
            layout.offsets,
        )

        def start(addresses):
            for places in np.reshape(addresses, (rounds, -1)).tolist():
                self._arena[:] = 0xFF
                memory = {b: self._arena[at : at + sizes.bytes(b)] for b, at in offsets.items()}
                for port, place in zip(stage.ports, places, strict=True):
                    cells = (ctypes.c_uint8 * sizes.bytes(port.buffer)).from_address(place)
                    memory[port.buffer] = np.ndarray(len(cells), np.uint8, cells)
                for port, place in zip(stage.outputs, places[len(stage.inputs) :], strict=True):
                    if place not in places[: len(stage.inputs)]:  # unless it is updated in place
                        memory[port.buffer][:] = 0xFF
                self._execute(stage.steps, sizes, memory | self.constants)

        return start

    def _execute(self, steps, sizes, memory):
        for launch in sizes.launches(steps):
            source = self.sources[launch.function.binary]
            pairs = zip(launch.arguments, source["types"], strict=True)
            arguments = [_argument(argument, kind, sizes, memory) for argument, kind in pairs]
            buffers = [x.buffer if isinstance(x, TensorMap) else x for x in launch.arguments]
            with (
                _confined([memory[x] for x in buffers if isinstance(x, Buffer)]),
                _with_exact_narrow_floats(),
                np.errstate(all="ignore"),
            ):
                _defined(source["text"])[(sizes(launch.blocks),)](*arguments)
        status = memory[STATUS]
        code, status[0] = status[0], 0
        if code:
            raise fault_error(self.program, sizes, code, status[code])


@functools.lru_cache  # the interpreter parses each kernel once
def _defined(text):
    import triton

    from support import hopper_twins, nibble_twins, twins

    modules = {"tl": triton.language, "intrinsics": twins, "hopper": hopper_twins}
    return define(text, modules | {"nibbles": nibble_twins}, triton.jit)


def _poison(size):
    return np.full(size, 0xFF, np.uint8)


def _argument(argument, kind, sizes, memory):
    import triton.language as tl
    from triton.runtime import interpreter

    def typed(value, name):
        kind = tl.str_to_ty(name, None)
        data = np.array([value], {"i32": np.int32, "i64": np.int64}.get(name, np.uint64))
        return tl.tensor(interpreter.TensorHandle(data, kind), kind)

    if isinstance(argument, TensorMap):
        base = memory[argument.buffer].ctypes.data + argument.buffer.dtype.itemsize * sizes(
            argument.offset
        )
        return interpreter.interpreter_semantic.make_tensor_descriptor(
            typed(base, "*" + kind[len("tensordesc<") : kind.index("[")]),
            [typed(size, "i32") for size in sizes.shape(argument.shape)],
            [*(typed(size, "i64") for size in sizes.shape(argument.strides[:-1])), tl.constexpr(1)],
            [tl.constexpr(side) for side in argument.box],
        )
    return typed(
        memory[argument].ctypes.data if isinstance(argument, Buffer) else sizes(argument), kind
    )


def _with_exact_narrow_floats():
    """The interpreter holds bfloat16 and float8 as bits, which it rounds and multiplies wrongly."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    narrow = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn}
    dot = InterpreterBuilder.create_dot

    def widened(x):
        if x.dtype.name not in narrow:
            return x
        return TensorHandle(x.data.view(narrow[x.dtype.name]).astype(np.float32), tl.float32)

    def convert(self, x, kind, *rounding):
        if (name := kind.scalar.name) not in narrow:
            return InterpreterBuilder.cast_impl(self, widened(x), kind)
        values = x.data.clip(-448, 448) if name == "fp8e4nv" else x.data
        values = values.astype(narrow[name])
        return TensorHandle(values.view(f"u{values.itemsize}"), kind.scalar)

    def exact_dot(self, a, b, *others):
        return dot(self, widened(a), widened(b), *others)

    casts = dict.fromkeys(("create_fp_to_fp", "create_fp_ext", "create_fp_trunc"), convert)
    return mock.patch.multiple(InterpreterBuilder, create_dot=exact_dot, **casts)


def _confined(arrays):
    from triton.runtime import interpreter

    starts = np.array([x.ctypes.data for x in arrays], np.uint64)
    ends = starts + np.array([x.nbytes for x in arrays], np.uint64)
    builder = interpreter.InterpreterBuilder
    load, store, patch_tensor = (
        builder.create_masked_load,
        builder.create_masked_store,
        interpreter._patch_lang_tensor,
    )

    def check(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)][:, None]
        assert ((used >= starts) & (used < ends)).any(1).all(), "a kernel left its buffers"

    def checked_load(self, pointers, mask, *others, **options):
        check(pointers, mask)
        return load(self, pointers, mask, *others, **options)

    def checked_store(self, pointers, value, mask, *others, **options):
        check(pointers, mask)
        return store(self, pointers, value, mask, *others, **options)

    def splat(self, kind, scalar):  # Triton's own gives a comparison the type of what it compared
        return interpreter.TensorHandle(np.full(kind.shape, scalar.data[0]), scalar.dtype.scalar)

    def with_working_index(tensor, scope):  # Triton 3.6's own fails under NumPy 2.4
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    patches = ExitStack()
    patches.enter_context(
        mock.patch.multiple(
            builder,
            create_masked_load=checked_load,
            create_masked_store=checked_store,
            create_splat=splat,
        )
    )
    # Outside its debug mode Triton reports no overflow, yet looks for it at five times the cost.
    options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    patches.enter_context(mock.patch.object(interpreter.interpreter_builder, "options", options))
    patches.enter_context(mock.patch.object(interpreter, "_patch_lang_tensor", with_working_index))
    return patches
