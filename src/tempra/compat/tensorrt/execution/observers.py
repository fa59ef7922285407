"""Watching a context's runs: debug tensors, and the time of each kernel."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

import tempra
from tempra.compat.tensorrt.execution.kernels import kernels_of
from tempra.compat.tensorrt.foundation.enums import TensorLocation
from tempra.compat.tensorrt.foundation.reporting import Reporter, failing_with, left_to_subclass
from tempra.compat.tensorrt.foundation.values import Dims, data_type, has_data_type
from tempra.errors import InputError
from tempra.tools.facades.kernels import timed_run, unfused_tensors
from tempra.tools.facades.machine import wait_for_stream

if TYPE_CHECKING:
    from tempra.compat.tensorrt.execution.engine import ICudaEngine


class IDebugListener:
    # It takes a tensor's address, location, type, shape and name, and the stream.
    process_debug_tensor = left_to_subclass("process_debug_tensor")


class IProfiler:
    report_layer_time = left_to_subclass("report_layer_time")


class Profiler(IProfiler):
    def report_layer_time(self, layer_name: str, ms: float) -> None:
        sys.stdout.write(f"{layer_name}: {ms:g}ms\n")


class ObservedContext(Reporter):
    """The part of an execution context that serves its debug listener and its profiler."""

    engine: Any = None
    profiler: IProfiler | None = None
    enqueue_emits_profile = True
    unfused_tensors_debug_state = False

    def __init__(self, engine: ICudaEngine) -> None:
        super().__init__(engine)
        self.engine, self._device = engine, engine._engine.device
        self.unfused_tensors_debug_state = engine._metadata.debugs_unfused
        self._listener: IDebugListener | None = None
        self._watched = dict.fromkeys(engine._metadata.debug, True)
        self._seconds: list[float] = []  # Of each kernel, in the last run that was profiled.

    # Debug tensors

    def set_debug_listener(self, listener: IDebugListener | None) -> bool:
        self._listener = listener
        return True

    def get_debug_listener(self) -> IDebugListener | None:
        return self._listener

    @failing_with(False)
    def set_tensor_debug_state(self, name: str, flag: bool) -> bool:
        if name not in self._watched:
            raise InputError(f"{name!r} was not marked with mark_debug")
        self._watched[name] = flag
        return True

    def set_all_tensors_debug_state(self, flag: bool) -> bool:
        self._watched = dict.fromkeys(self._watched, flag)
        self.unfused_tensors_debug_state = flag and self.engine._metadata.debugs_unfused
        return True

    def get_debug_state(self, name: str) -> bool:
        return self._watched.get(name, False)

    def _show_watched(self, outputs: Mapping[str, tempra.Tensor], stream: int) -> None:
        for name in (name for name, is_on in self._watched.items() if is_on):
            self._show(name, outputs[name], self.engine._logical(name, outputs[name].shape), stream)

    def _show_unfused(self, feeds: Mapping[str, Any], stream: int) -> None:
        """Their memory is reused within a run, so they are read in a run of their own."""
        if self._listener:
            wait_for_stream(self._device, stream)
            for name, array in unfused_tensors(self.engine._engine, feeds).items():
                if has_data_type(array.dtype):
                    tensor = tempra.Tensor(array.shape, array.dtype, self._device)
                    tempra.copy(tensor, np.asarray(array, order="C"))
                    self._show(name, tensor, Dims(array.shape), stream)

    def _show(self, name: str, tensor: tempra.Tensor, shape: Dims, stream: int) -> None:
        if self._listener:
            where, kind = TensorLocation.DEVICE, data_type(tensor.dtype)
            self._listener.process_debug_tensor(tensor.address, where, kind, shape, name, stream)

    # The profiler

    def report_to_profiler(self) -> bool:
        """False if there is no profiler, or no run has been profiled."""
        if self.profiler is None or not self._seconds:
            return False
        for kernel, seconds in zip(kernels_of(self.engine._engine), self._seconds, strict=True):
            self.profiler.report_layer_time(kernel.name, 1e3 * seconds)
        return True

    def _run_profiled(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any], stream: int
    ) -> None:
        """Kernels are timed one at a time, so this waits for the stream and then for the run."""
        wait_for_stream(self._device, stream)
        self._seconds = timed_run(self.engine._engine, feeds, outputs)
        if self.enqueue_emits_profile:
            self.report_to_profiler()
