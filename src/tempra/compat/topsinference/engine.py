"""Engines, whose inputs and outputs are lists, and their futures and refitters."""

from __future__ import annotations

import concurrent.futures
import os
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import numpy as np

import tempra
from tempra.compat.topsinference.batches import run_in_batches
from tempra.compat.topsinference.devices import claimed_device
from tempra.errors import EngineFileError, InputError
from tempra.tools.facades.machine import recorded


class BufferType(Enum):
    """Whether the inputs, and the outputs, are device memory."""

    IN_HOST_OUT_HOST = False, False
    IN_HOST_OUT_DEVICE = False, True
    IN_DEVICE_OUT_HOST = True, False
    IN_DEVICE_OUT_DEVICE = True, True


class PyFuture:
    def __init__(self, future: concurrent.futures.Future[list[Any]]) -> None:
        self._future = future

    def get(self) -> list[Any]:
        return self._future.result()

    def wait(self) -> None:
        self.get()

    def status(self) -> bool:
        return self._future.done()


class PyEngine:
    def __init__(self, engine: tempra.Engine | None = None) -> None:
        self._loaded = engine

    @property
    def _engine(self) -> tempra.Engine:
        if self._loaded is None:
            raise InputError("the engine is empty", hint="call load_tops_executable")
        return self._loaded

    def load_tops_executable(self, path: str | os.PathLike[str]) -> None:
        try:
            self._loaded = tempra.load(path, device=claimed_device())
        except EngineFileError as error:
            if "not a Tempra engine" in error.message:
                error.hint = "if another runtime built it, build it again from the ONNX model"
            raise

    def save_executable(self, path: str | os.PathLike[str]) -> None:
        self._engine.save(path)

    def get_input_num(self) -> int:
        return len(self._engine.inputs)

    def get_output_num(self) -> int:
        return len(self._engine.outputs)

    def get_input_shape(self, index: int) -> list[int]:
        return _sizes(self._engine.inputs[index])

    def get_output_shape(self, index: int) -> list[int]:
        return _sizes(self._engine.outputs[index])

    def get_input_dtype(self, index: int) -> Any:
        return self._engine.inputs[index].dtype

    def get_output_dtype(self, index: int) -> Any:
        return self._engine.outputs[index].dtype

    def run(
        self,
        input_tensor_list: Sequence[Any],
        output_tensor_list: list[Any],
        buffer_type: BufferType = BufferType.IN_HOST_OUT_HOST,
        py_stream: tempra.Stream | None = None,
    ) -> PyFuture:
        """An empty list of outputs is filled. Otherwise, its arrays or device memory are."""
        return self._start(None, input_tensor_list, output_tensor_list, buffer_type, py_stream)

    def runV2(  # noqa: N802
        self, input_tensor_list: Sequence[Any], py_stream: tempra.Stream | None = None
    ) -> PyFuture:
        return self.run(input_tensor_list, [], py_stream=py_stream)

    def run_with_batch(
        self,
        sample_nums: int,
        input_list: Sequence[Any],
        output_list: list[Any] | None = None,
        buffer_type: BufferType = BufferType.IN_HOST_OUT_HOST,
        py_stream: tempra.Stream | None = None,
    ) -> PyFuture:
        """Any number of samples, along the first axes, whatever batch the engine was built for."""
        outputs = [] if output_list is None else output_list
        return self._start(sample_nums, input_list, outputs, buffer_type, py_stream)

    @recorded
    def _start(
        self, samples: int | None, inputs: Sequence[Any], outputs: list[Any], kind: Any, stream: Any
    ) -> PyFuture:
        engine, (takes_memory, gives_memory) = self._engine, BufferType(kind).value
        if len(inputs) != len(engine.inputs):
            raise InputError(
                f"{len(inputs)} inputs were given for {[x.name for x in engine.inputs]}"
            )
        if len(outputs) not in (0, len(engine.outputs)):
            raise InputError(f"{len(outputs)} outputs were given for {len(engine.outputs)}")
        feeds = {
            x.name: _typed(x, given, samples) if takes_memory else given
            for x, given in zip(engine.inputs, inputs, strict=True)
        }

        @recorded
        def work() -> list[Any]:
            results = (
                engine.run(feeds) if samples is None else run_in_batches(engine, feeds, samples)
            )
            _deliver([*results.values()], outputs, engine.device if gives_memory else None)
            return outputs

        return PyFuture(stream.submit(work) if stream else _done(work))


def _done(work: Callable[[], list[Any]]) -> concurrent.futures.Future[list[Any]]:
    future = concurrent.futures.Future[list[Any]]()
    future.set_result(work())
    return future


def _sizes(binding: tempra.Binding) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in binding.shape]


def _typed(binding: tempra.Binding, memory: Any, samples: int | None) -> tempra.Tensor:
    """Memory from `mem_alloc` has no shape or type of its own."""
    if not isinstance(memory, tempra.Tensor):
        raise InputError(f"the buffer type says that input {binding.name!r} is device memory")
    shape = _sizes(binding) if samples is None else [samples, *_sizes(binding)[1:]]
    if memory.dtype == binding.dtype and len(memory.shape) == len(shape):
        return memory
    if -1 in shape:
        raise InputError(f"input {binding.name!r} has a free size", hint="use create_tensor")
    return memory.view(shape, binding.dtype)


def _deliver(results: list[Any], outputs: list[Any], device: str | None) -> None:
    if not outputs and device is None:
        outputs += (x.numpy() if isinstance(x, tempra.Tensor) else x for x in results)
        return
    if not outputs:
        outputs += (tempra.Tensor(x.shape, x.dtype, str(device)) for x in results)
    for target, result in zip(outputs, results, strict=True):
        if isinstance(target, tempra.Tensor):
            target = target.view(result.shape, result.dtype)
        elif _can_view(target, result.shape):
            target = target.reshape(result.shape)
        tempra.copy(target, result)


def _can_view(array: Any, shape: Sequence[int]) -> bool:
    return (
        isinstance(array, np.ndarray) and array.flags.c_contiguous and array.size == np.prod(shape)
    )


class PyRefitter:
    def __init__(self, engine: PyEngine) -> None:
        self._engine, self._given = engine._engine, dict[str, Any]()

    def get_all_weights(self) -> list[str]:
        return [x.name for x in self._engine.weights]

    def get_missing_weights(self) -> list[str]:
        return [name for name in self._engine.missing_weights if name not in self._given]

    @recorded
    def set_named_weights(self, name: str, weights: Any) -> None:
        self._given[self._engine.weights[name].name] = weights

    def refit_engine(self, keep_ranges: bool = False) -> None:
        """`keep_ranges` is Tempra's own, for a calibrated engine whose ranges still hold."""
        self._engine.refit(self._given, keep_ranges=keep_ranges)


def load(path: str | os.PathLike[str]) -> PyEngine:
    engine = PyEngine()
    engine.load_tops_executable(path)
    return engine
