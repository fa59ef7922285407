"""Refitting: weights are gathered one by one, and then given to the engine together."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from tempra.compat.devices import has_other_context, wait_in_client_context
from tempra.compat.tensorrt.execution.engine import ICudaEngine
from tempra.compat.tensorrt.execution.runtime import max_threads_setting
from tempra.compat.tensorrt.foundation.enums import ErrorCode, TensorLocation, WeightsRole
from tempra.compat.tensorrt.foundation.reporting import ILogger, Reporter, failing_with
from tempra.compat.tensorrt.foundation.values import Dims, Weights, data_type
from tempra.compat.tensorrt.network.model_reader import ModelReader, read_model
from tempra.errors import Error, InputError, choose_from
from tempra.tools.facades.caches import calibrated_peaks
from tempra.tools.facades.machine import wait_for_stream
from tempra.tools.models import Model


class Refitter(Reporter):
    max_threads = max_threads_setting()
    weights_validation = True  # Weights are checked whatever this is set to.
    # Tempra's own setting. It says that a calibrated engine's ranges suit the new weights too.
    keep_ranges = False

    def __init__(self, engine: ICudaEngine, logger: ILogger) -> None:
        super().__init__(logger)
        self._engine, self.error_recorder = engine._engine, engine.error_recorder
        self._shapes = {x.name: Dims.of(x.shape) for x in self._engine.weights}
        # Clients give weights in the model's own types, though the engine may have narrowed them.
        self._types = {
            x.name: data_type(ir.DataType(x.data_type).numpy())
            for x in engine._model.graph.initializer
        }
        self._roles = {
            (layer, WeightsRole[role]): name
            for layer, role, name in engine._metadata.roles
            if name in self._shapes
        }
        self._given: dict[str, tuple[Weights, Any]] = {}
        self._peaks, self._confirmed = calibrated_peaks(self._engine), set[str]()

    # By name

    def get_all_weights(self) -> list[str]:
        return list(self._shapes)

    def get_missing_weights(self) -> list[str]:
        """Only a stripped engine lacks any, since each weight can be refitted without others."""
        return [name for name in self._engine.missing_weights if name not in self._given]

    @failing_with(Weights)
    def get_weights_prototype(self, weights_name: str) -> Weights:
        return self._prototype(weights_name)

    @failing_with(False)
    def set_named_weights(
        self, name: str, weights: Any, location: int = TensorLocation.HOST
    ) -> bool:
        new, old = Weights.of(weights), self._prototype(name)
        if (new.dtype, new.size) != (old.dtype, old.size):
            raise InputError(
                f"weight {name!r} is {old.size} of {old.dtype}, not {new.size} of {new.dtype}"
            )
        self._given[name] = new, TensorLocation(location)
        return True

    def get_named_weights(self, weights_name: str) -> Weights:
        return self._given.get(weights_name, (Weights(), None))[0]

    def get_weights_location(self, weights_name: str) -> Any:
        return self._given.get(weights_name, (None, TensorLocation.HOST))[1]

    def unset_named_weights(self, weights_name: str) -> bool:
        return self._given.pop(weights_name, None) is not None

    def _prototype(self, name: str) -> Weights:
        if name not in self._shapes:
            raise InputError(
                f"the engine has no weight {name!r} to refit", hint=choose_from(name, self._shapes)
            )
        return Weights(self._types[name], 0, math.prod(self._shapes[name]))

    # By layer and role

    def get_all(self) -> tuple[list[str], list[Any]]:
        return [layer for layer, _ in self._roles], [role for _, role in self._roles]

    def get_missing(self) -> tuple[list[str], list[Any]]:
        missing = self.get_missing_weights()
        pairs = [pair for pair, name in self._roles.items() if name in missing]
        return [layer for layer, _ in pairs], [role for _, role in pairs]

    @failing_with(False)
    def set_weights(self, layer_name: str, role: int, weights: Any) -> bool:
        if (name := self._roles.get((layer_name, role))) is None:
            raise InputError(
                f"there is no layer {layer_name!r} with a {WeightsRole(role)} to refit"
            )
        return bool(self.set_named_weights(name, weights))

    # Dynamic ranges

    def get_tensors_with_dynamic_range(self) -> list[str]:
        return list(self._peaks)

    @failing_with(None)
    def get_dynamic_range(self, tensor_name: str) -> tuple[float, float]:
        if tensor_name not in self._peaks:
            raise InputError(f"the engine has no range for {tensor_name!r}")
        return -self._peaks[tensor_name], self._peaks[tensor_name]

    @failing_with(False)
    def set_dynamic_range(self, tensor_name: str, range: Sequence[float]) -> bool:
        """Ranges are compiled in, so this can only confirm one. Confirming all is `keep_ranges`."""
        if (known := self.get_dynamic_range(tensor_name)) is None:
            return False
        if not math.isclose(max(map(abs, range)), known[1], rel_tol=1e-6):
            raise InputError(
                f"the range of {tensor_name!r} is compiled in as {known}",
                hint="build a new engine to change it",
            )
        self._confirmed.add(tensor_name)
        return True

    # The refit

    @failing_with(False)
    def refit_cuda_engine(self) -> bool:
        if missing := self.get_missing_weights():
            raise InputError(f"{len(missing)} weight(s) are still missing, such as {missing[0]!r}")
        places = {TensorLocation.HOST: "cpu", TensorLocation.DEVICE: self._engine.device}
        arrays = {
            name: weights.numpy(places[location]).reshape(self._shapes[name])
            for name, (weights, location) in self._given.items()
        }
        keep_ranges = self.keep_ranges or self._confirmed >= self._peaks.keys()
        with self._relaying():
            self._engine.refit(arrays, keep_ranges=bool(self._peaks) and keep_ranges)
        return True

    def refit_cuda_engine_async(self, stream_handle: Any) -> bool:
        """It waits for the stream, whose work may be making the weights, and then for the refit."""
        if has_other_context(self._engine.device):
            wait_in_client_context(int(stream_handle or 0))
        else:
            wait_for_stream(self._engine.device, stream_handle)
        return bool(self.refit_cuda_engine())


class OnnxParserRefitter(ModelReader):
    def __init__(self, refitter: Refitter, logger: ILogger) -> None:
        super().__init__(logger)
        self._refitter = refitter

    def refit_from_file(self, model: str | os.PathLike[str]) -> bool:
        return self.refit_from_bytes(model)

    def refit_model_proto(self) -> bool:
        return self.refit_from_bytes(self._proto, self._path)

    def refit_from_bytes(self, model: Any, path: str | os.PathLike[str] | None = None) -> bool:
        """Give the refitter the model's weights. The client then calls `refit_cuda_engine`."""
        refitter, stored = self._refitter, Model.inside(self._refitter._engine).weights
        try:
            weights = read_model(model, path).weights
            for name in (name for name in refitter._types if name in stored):
                _check(name, weights.get(name), stored[name], name in refitter._shapes)
        except Error as error:
            return self._fail(ErrorCode.REFIT_FAILED, error)
        return all(refitter.set_named_weights(name, weights[name]) for name in refitter._shapes)


def _check(name: str, new: Any, old: Any, can_change: bool) -> None:
    if new is None or new.shape != old.shape:
        raise InputError(f"the model has no weight {name!r} of the shape {old.shape}")
    if not can_change and new.astype(old.dtype).tobytes() != old.tobytes():
        raise InputError(f"weight {name!r} is compiled in, and differs", hint="build a new engine")
