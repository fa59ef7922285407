"""`IOBinding`: inputs and outputs that stay where the program has put them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tempra.api import Tensor, copy
from tempra.api.system import synchronize
from tempra.compat.onnxruntime.compiled_model import CompiledModel, as_tensor
from tempra.compat.onnxruntime.values import (
    OrtDevice,
    OrtValue,
    address_of,
    as_runtime_error,
    moved,
    numpy_type,
)

if TYPE_CHECKING:
    from tempra.compat.onnxruntime.session import InferenceSession


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._unallocated: dict[str, str] = {}  # the devices of outputs that each run allocates

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = OrtValue(as_tensor(name, arr_on_cpu, self._input_type(name)))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = OrtDevice.make(device_type, device_id)
        self.bind_ortvalue_input(name, _value_at(buffer_ptr, device, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._input_type(name)
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        device = OrtDevice.make(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name], self._unallocated[name] = OrtValue(None), device._name
        elif element_type is None or shape is None:
            raise ValueError("`element_type` and `shape` are needed with pre-allocated memory")
        else:
            self.bind_ortvalue_output(name, _value_at(buffer_ptr, device, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue
        self._unallocated.pop(name, None)

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._unallocated.clear()

    def synchronize_inputs(self) -> None:
        """Wait for all work on the session's GPU, which may still be writing them."""
        synchronize(self._session._sess.settings.device)

    def synchronize_outputs(self) -> None:
        """A run has finished when its call returns, so there is nothing to wait for."""

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs.values())

    def get_outputs_as_ortvaluevector(self) -> list[OrtValue]:
        return self.get_outputs()

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [
            x.numpy().copy() if x.device_name() == "cpu" else x.numpy() for x in self.get_outputs()
        ]

    def _input_type(self, name: str) -> np.dtype:
        if (dtype := self._session._sess.model.dtypes.get(name)) is None:
            raise RuntimeError(f"Failed to find NodeArg with name: {name} in the def list")
        return dtype

    def _run(self, compiled: CompiledModel) -> None:
        if not self._outputs:
            raise RuntimeError("Error in execution: At least one output should be requested.")
        device, inputs = compiled.settings.device, [x._data for x in self._inputs.values()]
        feed = {name: _reachable(x, device) for name, x in self._inputs.items()}
        targets = {name: self._target(name, device, inputs) for name in self._outputs}
        results = compiled.run(list(self._outputs), feed, targets)
        for name, bound in self._outputs.items():
            if name in self._unallocated:  # The last run's value may still be in use.
                self._outputs[name] = OrtValue(moved(results[name], self._unallocated[name]))
            elif results[name] is not bound._data:
                copy(bound._data, results[name])

    def _target(self, name: str, device: str, inputs: Sequence[Any]) -> Any:
        """The bound tensor if the engine can write to it, or else an allocator.

        A program may bind one buffer as an input and as an output, as for a decoder's cache.
        """
        bound = self._outputs[name]._data
        if name in self._unallocated:
            return functools.partial(
                _allocate, "cpu" if self._unallocated[name] == "cpu" else device
            )
        if bound.device in ("cpu", device) and not any(_overlap(bound, x) for x in inputs):
            return bound
        return functools.partial(_allocate, device)


def _value_at(address: int, device: OrtDevice, element_type: Any, shape: Sequence[int]) -> OrtValue:
    with as_runtime_error():
        return OrtValue(Tensor(shape, numpy_type(element_type), device._name, address=address))


def _reachable(value: OrtValue, device: str) -> OrtValue:
    """An engine reads host memory and that of its own device."""
    return value if value._data.device in ("cpu", device) else OrtValue(moved(value._data, device))


def _allocate(device: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | Tensor:
    return np.empty(shape, dtype) if device == "cpu" else Tensor(shape, dtype, device)


def _overlap(a: Any, b: Any) -> bool:
    return a.device == b.device and -a.nbytes < address_of(a) - address_of(b) < b.nbytes
