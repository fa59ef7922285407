"""The engines behind a session, and ONNX Runtime's rules for what may be fed to them."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tempra.api import Context, Engine, build
from tempra.compat.onnxruntime.errors import InvalidArgument, translated
from tempra.compat.onnxruntime.model_file import ModelFile, Size
from tempra.compat.onnxruntime.options import SessionOptions
from tempra.compat.onnxruntime.providers import ProviderSettings
from tempra.compat.onnxruntime.values import OrtValue, onnx_type, type_name
from tempra.errors import Error, ShapeError, choose_from

# How a feed departs from what the model declares: the ranks of the initializers that it overrides,
# and of the inputs that declare none. Each signature needs an engine of its own.
Signature = tuple[tuple[str, int], ...]


class CompiledModel:
    """Nearly every session has one engine. Others are built when a feed first needs them."""

    def __init__(
        self, model: ModelFile, options: SessionOptions, settings: ProviderSettings
    ) -> None:
        self.model, self.settings, self._options = model, settings, options
        self.output_names = [x.name for x in model.outputs]
        self._declared = {x.name: x.shape for x in (*model.inputs, *model.overridable)}
        self._required = [x.name for x in model.inputs]
        self._overridable = [x.name for x in model.overridable]
        self._rankless = [x.name for x in model.inputs if not x.shape]
        self._engines: dict[Signature, Engine] = {}
        self._idle: dict[Engine, list[Context]] = {}
        self._building = threading.Lock()

    def declared_engine(self) -> Engine:
        """The engine for feeds that are just as the model declares them."""
        return self._engine(())

    def check_complete(self, feed: Mapping[str, Any]) -> None:
        if missing := [name for name in self._required if name not in feed]:
            raise ValueError(
                f"Required inputs ({missing}) are missing from input feed ({[*feed]})."
            )

    def run(
        self,
        names: Sequence[str],
        feed: Mapping[str, Any],
        targets: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """`targets` are the tensors or allocators of outputs, as `Context.run` takes them."""
        tensors = self._tensors(feed)
        if names is not self.output_names:
            for name in set(names).difference(self.output_names):
                hint = choose_from(name, self.output_names)
                raise InvalidArgument(f"Invalid output name:{name}", hint=hint)
        try:
            return self._run(names, tensors, targets)
        except Error as error:
            if isinstance(error, ShapeError):
                self._check_declared_shapes(tensors)
            raise translated(error) from None

    def _run(self, names: Sequence[str], tensors: dict[str, Any], targets: Any) -> dict[str, Any]:
        engine = self._engine(self._signature(tensors))
        wanted = None if names is self.output_names else names
        if targets is None:
            return engine.run(tensors, output_names=wanted)
        idle = self._idle[engine]
        try:
            context = idle.pop()
        except IndexError:
            context = engine.context()
        try:
            return context.run(tensors, targets, output_names=wanted)
        finally:
            idle.append(context)

    def _tensors(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        tensors, dtypes = {}, self.model.dtypes
        for name, value in feed.items():
            if value is None:
                continue
            if (dtype := dtypes.get(name)) is None:
                raise InvalidArgument(f"Invalid input name: {name}", hint=choose_from(name, dtypes))
            tensor = value if type(value) is np.ndarray else as_tensor(name, value, dtype)
            if tensor.dtype != dtype:
                actual, expected = (type_name(onnx_type(x)) for x in (tensor.dtype, dtype))
                raise InvalidArgument(
                    f"Unexpected input data type. Actual: ({actual}) , expected: ({expected})",
                    hint=f"the input is {name!r}",
                )
            tensors[name] = tensor
        return tensors

    def _signature(self, tensors: Mapping[str, Any]) -> Signature:
        ranks = [(x, len(tensors[x].shape)) for x in self._overridable if x in tensors]
        for name in self._rankless:
            if name in tensors and (tensors[name].shape or not self.model.has_all_ranks):
                ranks.append((name, len(tensors[name].shape)))
        return tuple(ranks)

    def _engine(self, signature: Signature) -> Engine:
        if engine := self._engines.get(signature):
            return engine
        with self._building:
            if signature not in self._engines:
                engine = self._build(signature)
                self._idle[engine], self._engines[signature] = [], engine
            return self._engines[signature]

    def _build(self, signature: Signature) -> Engine:
        shapes: dict[str, list[Size]] = {}
        if self.model.has_size_overrides:
            shapes = {x.name: x.shape for x in self.model.inputs if x.shape}
        shapes |= {name: self._declared[name] or [None] * rank for name, rank in signature}
        return build(
            self.model.for_building(),
            device=self.settings.device,
            threads=max(self._options.intra_op_num_threads, 0) or None,
            progress=lambda *_: not self._options._is_cancelled,
            input_shapes=shapes or None,
            **self.settings.build_options,
        )

    def _check_declared_shapes(self, tensors: Mapping[str, Any]) -> None:
        for name, tensor in tensors.items():
            declared, shape = self._declared[name], tensor.shape
            if declared and len(declared) != len(shape):
                raise InvalidArgument(
                    f"Invalid rank for input: {name} Got: {len(shape)} Expected: {len(declared)}"
                )
            wrong = [
                f"\n index: {axis} Got: {shape[axis]} Expected: {size}"
                for axis, size in enumerate(declared)
                if isinstance(size, int) and size != shape[axis]
            ]
            if wrong:
                message = f"Got invalid dimensions for input: {name} for the following indices"
                raise InvalidArgument("".join([message, *wrong]))


def as_tensor(name: str, value: Any, dtype: np.dtype) -> Any:
    """Lists and single numbers take the input's type. Arrays keep their own."""
    if isinstance(value, OrtValue):
        return value._data
    if isinstance(value, (np.ndarray, np.generic)):
        return np.asarray(value)
    if isinstance(value, (list, int, float)):
        return np.asarray(value, dtype)
    raise RuntimeError(
        f"input {name!r} must be a NumPy array, a list or an OrtValue, not {type(value)}"
    )
