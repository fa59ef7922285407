"""The plugins of a shared library, as class plugins. The structures mirror tempra_plugin.h."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

from tempra.plugins import classes
from tempra.plugins.classes import Descs, DynamicDescs, Phase
from tempra.plugins.failures import PluginError
from tempra.plugins.fields import MOST_DIMS, PluginField, PluginFieldCollection
from tempra.plugins.tensors import (
    DataType,
    DimensionExpr,
    DimensionOperation,
    DimsExprs,
    ExprBuilder,
    dim_of,
)
from tempra.symbolic.dims import Dim

ABI = 1
_DEVICES = {"cpu": 1, "cuda": 2}


class _Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("size", c_int64), ("type", c_int32))


class _CTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("shape", c_int64 * MOST_DIMS),
        ("rank", c_int32),
        ("type", c_int32),
    )


class _Tensors(ctypes.Structure):
    _fields_ = (
        ("inputs", POINTER(_CTensor)),
        ("outputs", POINTER(_CTensor)),
        ("input_count", c_int32),
        ("output_count", c_int32),
    )


_Combine = CFUNCTYPE(c_int64, c_int32, c_int64, c_int64)


class _Table(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("abi", "devices", "output_count")),
        *((name, c_char_p) for name in ("name", "version", "namespace")),
        ("field_names", POINTER(c_char_p)),
        ("create", CFUNCTYPE(c_char_p, POINTER(_Field), c_int32, POINTER(c_void_p))),
        ("destroy", CFUNCTYPE(None, c_void_p)),
        ("describe", CFUNCTYPE(c_char_p, c_void_p, POINTER(_Tensors), _Combine)),
        ("workspace_size", CFUNCTYPE(c_int64, c_void_p, POINTER(_Tensors))),
        ("enqueue", CFUNCTYPE(c_char_p, c_void_p, POINTER(_Tensors), c_void_p, c_int32, c_void_p)),
    )


def include_folder() -> Path:
    """Where tempra_plugin.h is, for a C compiler's -I."""
    return Path(__file__).parent


def creators_in(path: str) -> list[classes.Creator]:
    try:
        tables = ctypes.CDLL(path).tempra_plugins
    except OSError as error:
        raise PluginError(f"cannot load the library: {error}") from error
    except AttributeError:
        raise PluginError(
            "the library does not export tempra_plugins",
            hint="it must follow tempra_plugin.h: one built against TensorRT cannot be loaded",
        ) from None
    tables.restype = POINTER(POINTER(_Table))
    return [_Creator(table.contents) for table in _before_null(tables())]


def _before_null(array: Any) -> list[Any]:
    return [*itertools.takewhile(bool, map(array.__getitem__, itertools.count()))] if array else []


class _Creator(classes.CreatorV3):
    def __init__(self, table: _Table) -> None:
        if table.abi != ABI:
            raise PluginError(f"it has plugin ABI {table.abi}, and this Tempra reads only {ABI}")
        if not (table.name and table.describe and table.enqueue):
            raise PluginError("each of its plugins needs a name, `describe` and `enqueue`")
        self._table, self.name = table, table.name.decode()
        self.plugin_version = (table.version or b"1").decode()
        self.plugin_namespace = (table.namespace or b"").decode()
        self.field_names = [PluginField(name.decode()) for name in _before_null(table.field_names)]
        self.devices = [kind for kind, bit in _DEVICES.items() if table.devices & bit]

    def create_plugin(
        self, name: str, fields: PluginFieldCollection, phase: Phase
    ) -> _LibraryPlugin:
        return _LibraryPlugin(self._table, fields)


class _LibraryPlugin(classes.PluginV3, classes.PluginV3Build, classes.PluginV3Runtime):
    """`describe` gives types and shapes at once, so shapes are asked for first."""

    def __init__(self, table: _Table, fields: Sequence[PluginField]) -> None:
        self._table, self._fields, self._state = table, fields, c_void_p()
        self.num_outputs = table.output_count
        self._described: list[_CTensor] = []
        records = [_Field(x.name.encode(), x.data.ctypes.data, x.size, x.type) for x in fields]
        self._records = (_Field * len(records))(*records)
        if table.create:
            _check("create", table.create(self._records, len(records), self._state))

    def clone(self) -> _LibraryPlugin:
        return _LibraryPlugin(self._table, self._fields)

    def destroy(self) -> None:
        if self._table.destroy:
            self._table.destroy(self._state)

    def get_fields_to_serialize(self) -> Sequence[PluginField]:
        return self._fields

    def supports_format_combination(self, pos: int, in_out: DynamicDescs, num_inputs: int) -> bool:
        return True

    def get_output_data_types(self, input_types: list[DataType]) -> list[DataType]:
        return [DataType(x.type) for x in self._described]

    def get_output_shapes(
        self, inputs: list[DimsExprs], shape_inputs: list[DimsExprs], expr_builder: ExprBuilder
    ) -> list[DimsExprs]:
        unknown: list[Dim] = []
        mistakes: list[Exception] = []

        def handle(size: DimensionExpr) -> int:
            if isinstance(dim := dim_of(size), int) and dim >= 0:
                return dim
            if dim not in unknown:
                unknown.append(dim)
            return ~unknown.index(dim)

        def size(handle: int) -> DimensionExpr:
            return DimensionExpr(handle if handle >= 0 else unknown[~handle])

        def combine(operation: int, a: int, b: int) -> int:
            try:
                return handle(
                    ExprBuilder.operation(DimensionOperation(operation), *map(size, (a, b)))
                )
            # An exception cannot unwind through C code.
            except (ArithmeticError, LookupError, ValueError) as error:
                mistakes.append(error)
                return 0

        pairs = zip(inputs, expr_builder.input_types, strict=True)
        given = [_tensor([*map(handle, shape)], kind) for shape, kind in pairs]
        tensors = _tensors(given, [_CTensor(rank=-1)] * self.num_outputs)
        _check("describe", self._table.describe(self._state, tensors, _Combine(combine)))
        if mistakes:
            raise mistakes[0]
        self._described = [*map(_CTensor.from_buffer_copy, tensors.outputs[: self.num_outputs])]
        if not all(0 <= x.rank <= MOST_DIMS for x in self._described):
            raise PluginError(f"its `describe` must give each output a rank of 0 to {MOST_DIMS}")
        return [DimsExprs([*map(size, x.shape[: x.rank])]) for x in self._described]

    def get_workspace_size(self, inp: DynamicDescs, out: DynamicDescs) -> int:
        if not self._table.workspace_size:
            return 0
        largest = ([_tensor(x.max, x.desc.type) for x in descs] for descs in (inp, out))
        return int(self._table.workspace_size(self._state, _tensors(*largest)))

    def enqueue(
        self,
        input_desc: Descs,
        output_desc: Descs,
        inputs: list[int],
        outputs: list[int],
        workspace: int,
        stream: int,
    ) -> None:
        sides = (
            [_tensor(x.dims, x.type, address) for x, address in zip(*side, strict=True)]
            for side in ((input_desc, inputs), (output_desc, outputs))
        )
        tensors, device = _tensors(*sides), _DEVICES[output_desc[0].device]
        _check("enqueue", self._table.enqueue(self._state, tensors, workspace, device, stream))


def _tensor(shape: Sequence[int], kind: DataType, address: int = 0) -> _CTensor:
    if len(shape) > MOST_DIMS:
        raise PluginError(f"a library's plugin takes tensors of up to {MOST_DIMS} dimensions")
    return _CTensor(address, tuple(shape), len(shape), kind)


def _tensors(inputs: Sequence[_CTensor], outputs: Sequence[_CTensor]) -> _Tensors:
    arrays = ((_CTensor * len(side))(*side) for side in (inputs, outputs))
    return _Tensors(*arrays, len(inputs), len(outputs))


def _check(function: str, message: bytes | None) -> None:
    if message is not None:
        raise PluginError(f"the plugin's {function} failed: {message.decode(errors='replace')}")
