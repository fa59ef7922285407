"""Make an engine's plugins from what is registered, and call them between its stages."""

from __future__ import annotations

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from tempra.errors import located
from tempra.plugins.classes import Phase
from tempra.plugins.failures import PluginError, blaming, tell
from tempra.plugins.fields import PluginField
from tempra.plugins.functions import ArrayFunction, FunctionCreator
from tempra.plugins.instances import Instance
from tempra.plugins.registry import Identity, creator_for
from tempra.plugins.tensors import DataType, PluginTensorDesc
from tempra.program.plugin_call import PluginCall, Recipe, Result, plugin_calls
from tempra.program.records import Program
from tempra.runtime.devices import CPU, Device
from tempra.runtime.drivers.cpu.runner import HostRunner
from tempra.runtime.execution.runner import Runner, TensorHandle
from tempra.runtime.execution.shapes import Sizes
from tempra.runtime.tensors.dlpack import TensorView, device_of
from tempra.runtime.tensors.tensor import Tensor, host_array, view_of
from tempra.symbolic.dtypes import U8, Array

# Each engine has its own plugins, which are kept for as long as its program lives.
_made = weakref.WeakKeyDictionary[Recipe, Any]()


def make_plugins(program: Program, device: Device) -> None:
    """Make them all now, so that a missing one is an error at load."""
    for call in plugin_calls(program.script):
        with located(call.node), device.driver:
            _plugin_for(call.plugin)


def caller_of(call: PluginCall[int], device: Device, runner: Runner) -> Caller:
    """Each context has callers of its own."""
    return (_FunctionCaller if call.plugin.is_function else _ClassCaller)(call, device, runner)


def _plugin_for(recipe: Recipe) -> Any:
    if recipe not in _made:
        creator = creator_for(identity := Identity(recipe.name, recipe.version, recipe.namespace))
        is_class = not isinstance(creator, FunctionCreator)
        is_alike = isinstance(creator, ArrayFunction) if recipe.is_function else is_class
        if not is_alike or recipe.device not in creator.devices:
            raise PluginError(
                f"the engine was built with a {'function' if recipe.is_function else 'class'} "
                f"that works on {recipe.device}, which the registered {identity} is not",
                hint="register that one, or build the engine again",
            )
        if is_class:
            fields = [PluginField.restored(*stored) for stored in recipe.fields]
            _made[recipe] = Instance.created(creator, recipe.node_name, fields, Phase.RUNTIME)
        else:
            _made[recipe] = creator
    return _made[recipe]


class Caller(ABC):
    """A plugin that works on the host, in an engine on a GPU, has its tensors copied both ways."""

    def __init__(self, call: PluginCall[int], device: Device, runner: Runner) -> None:
        self._call, self._runner = call, runner
        self._needs_copies = call.plugin.device != device.kind
        self._device = CPU if self._needs_copies else device  # where the plugin works
        self._place = HostRunner(runner.program, runner.tables) if self._needs_copies else runner

    def __call__(self, inputs: list[TensorHandle], sizes: Sizes) -> list[TensorHandle]:
        if not self._needs_copies:
            return self._results(inputs, sizes)
        arrays = [self._runner.download(x, sizes) for x in inputs]
        results = self._results([*map(self._place.upload, arrays)], sizes)
        return [self._runner.upload(self._place.download(x, sizes)) for x in results]

    @abstractmethod
    def _results(self, inputs: list[TensorHandle], sizes: Sizes) -> list[TensorHandle]: ...

    def _copy(self, source: TensorHandle | TensorView) -> TensorHandle:
        copy = self._place.empty(source.dtype, source.shape)
        size = math.prod(source.shape) * source.dtype.itemsize
        self._place.copy(copy.address, source.address, size)
        return copy


class _FunctionCaller(Caller):
    def __init__(self, call: PluginCall[int], device: Device, runner: Runner) -> None:
        super().__init__(call, device, runner)
        with located(call.node):
            self._function: ArrayFunction = _plugin_for(call.plugin)
            self._keywords = self._function.keywords(len(call.inputs), dict(call.plugin.fields))

    def _results(self, inputs: list[TensorHandle], sizes: Sizes) -> list[TensorHandle]:
        expected = self._call.results
        self._place.wait(sizes)  # The function may use any stream.
        with located(self._call.node):
            given = self._function.call([*map(self._argument, inputs)], self._keywords)
            if len(given) != len(expected):
                raise PluginError(f"the plugin returned {len(given)} outputs, not {len(expected)}")
            views = [self._view(n, x) for n, x in enumerate(given)]
            for number, view in enumerate(views):
                _check(number, view, expected[number], sizes)
        results = [*map(self._copy, views)]  # It may reuse its results, or return an input.
        self._place.wait(sizes)
        return results

    def _argument(self, tensor: TensorHandle) -> Array | Tensor:
        view = TensorView(tensor.address, tensor.dtype, tensor.shape, self._device, tensor.owner)
        if view.device != CPU:
            return Tensor._over(view)
        array = view.array()
        array.flags.writeable = False
        return array

    def _view(self, number: int, result: Any) -> TensorView:
        name = f"the plugin's output {number}"
        if not isinstance(result, np.generic) and not hasattr(result, "__dlpack__"):
            raise PluginError(f"{name} is a {type(result).__name__}, not an array")
        with blaming(f"reading {name}"):
            if (device := device_of(result)) == CPU:
                array = result if isinstance(result, np.generic) else host_array(name, result)
                return TensorView.of(np.asarray(array, order="C"))
            if device != self._device:
                raise PluginError(f"{name} is on {device}, not on {self._device}")
            return view_of(name, result, self._place.stream)


def _check(number: int, view: TensorView, expected: Result, sizes: Sizes) -> None:
    dtype, shape = expected[0], [dim if dim is None else sizes(dim) for dim in expected[1]]
    fits = all(want in (None, size) for want, size in zip(shape, view.shape, strict=False))
    if view.dtype != dtype or len(view.shape) != len(shape) or not fits:
        raise PluginError(
            f"the plugin returned {view.dtype}{list(view.shape)} as output {number}, "
            f"where {dtype}{shape} was promised",
            hint="mend the function, or the `outputs` of its decorator",
        )


class _ClassCaller(Caller):
    def __init__(self, call: PluginCall[int], device: Device, runner: Runner) -> None:
        super().__init__(call, device, runner)
        with located(call.node):
            self._instance = _plugin_for(call.plugin).attached(str(self._device))
            self._plugin = self._instance.runtime
            tell(self._plugin, "set_tactic", call.plugin.tactic)
        self._layout: object = None
        self._descs: list[list[PluginTensorDesc]] = []
        self._workspace = self._place.empty(U8, (0,))

    def _results(self, inputs: list[TensorHandle], sizes: Sizes) -> list[TensorHandle]:
        call = self._call
        largest = _with(sizes, call, [sizes(count.most) for count in call.counts])
        outputs = [self._place.empty(dtype, largest.shape(shape)) for dtype, shape in call.results]  # type: ignore[arg-type]
        for count in call.counts:  # Some plugins add to their count without clearing it.
            size = outputs[count.output]
            outputs[count.output] = self._copy(self._place.upload(np.zeros(size.shape, size.dtype)))
        for output, source in call.plugin.aliases:  # Others may need the input unchanged.
            inputs[source] = outputs[output] = self._copy(inputs[source])
        addresses = [[x.address for x in side] for side in (inputs, outputs)]
        with located(call.node):
            if (layout := ([x.shape for x in inputs + outputs], addresses[0])) != self._layout:
                self._layout = None
                self._reshape(inputs, outputs)
                self._layout = layout
            room, stream = self._workspace.address, self._place.stream
            tell(self._plugin, "enqueue", *self._descs, *addresses, room, stream)
        return self._counted(outputs, sizes) if call.counts else outputs

    def _reshape(self, inputs: Sequence[TensorHandle], outputs: Sequence[TensorHandle]) -> None:
        device = self._call.plugin.device
        self._descs = [
            [PluginTensorDesc(x.shape, DataType.of(x.dtype), device=device) for x in side]
            for side in (inputs, outputs)
        ]
        tell(self._plugin, "on_shape_change", *self._descs)
        if (size := self._call.plugin.workspace) is None:
            size = self._instance.exact_workspace_size(*self._descs)
        if size > self._workspace.shape[0]:
            self._workspace = self._place.empty(U8, (size,))

    def _counted(self, outputs: list[TensorHandle], sizes: Sizes) -> list[TensorHandle]:
        """The outputs in the shapes that the plugin's own counts give them."""
        call = self._call
        numbers = [int(self._place.download(outputs[x.output], sizes)) for x in call.counts]
        for count, number in zip(call.counts, numbers, strict=True):
            if not 0 <= number <= sizes(count.most):
                raise PluginError(
                    f"{call.node}: the plugin wrote the size {number} to output {count.output}, "
                    f"where 0 to {sizes(count.most)} was promised"
                )
        found = _with(sizes, call, numbers)
        shapes = (found.shape(shape) for _, shape in call.results)  # type: ignore[arg-type]
        with located(call.node):
            return list(map(_shrunk, outputs, shapes))


def _with(sizes: Sizes, call: PluginCall[int], numbers: Sequence[int]) -> Sizes:
    names = (count.symbol.name for count in call.counts)
    return Sizes(sizes.symbols | dict(zip(names, numbers, strict=True))) if numbers else sizes


def _shrunk(tensor: TensorHandle, shape: tuple[int, ...]) -> TensorHandle:
    if (size := math.prod(shape)) > math.prod(tensor.shape) or min(shape, default=0) < 0:
        raise PluginError(f"an output of {list(shape)} does not fit in {list(tensor.shape)}")
    host = None if tensor.host is None else tensor.host.reshape(-1)[:size].reshape(shape)
    return TensorHandle(tensor.address, tensor.dtype, shape, tensor.owner, host, tensor.charge)
