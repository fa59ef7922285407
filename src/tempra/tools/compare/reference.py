"""ONNX Runtime, as the judge of results and as the peer in timings."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from tempra.api import Engine
from tempra.api.view import EngineView
from tempra.errors import InputError, ModelError
from tempra.symbolic.dtypes import Array, is_float
from tempra.tools.extras import require
from tempra.tools.models import Model

log = logging.getLogger("tempra")

_FATAL_ONLY = 4


class OnnxRuntime:
    def __init__(
        self, model: Model, outputs: Sequence[str], *, rival_of: Engine | None = None
    ) -> None:
        """As a judge it rewrites nothing. As a rival it does its best, on the engine's device."""
        runtime = _imported()
        options = runtime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        providers: list[Any] = ["CPUExecutionProvider"]
        if rival_of is None:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        else:
            options.intra_op_num_threads = EngineView(rival_of).threads
            has_cuda = "CUDAExecutionProvider" in runtime.get_available_providers()
            if rival_of.device != "cpu" and has_cuda:
                ordinal = rival_of.device.partition(":")[2]
                providers.insert(0, ("CUDAExecutionProvider", {"device_id": ordinal}))
        with tempfile.TemporaryDirectory() as folder, _refusals():
            path = Path(folder, "model.onnx")  # a file, since protobuf stops at 2 GB
            ir.save(model.part(outputs), path, external_data="weights", size_threshold_bytes=2**16)
            self._session = runtime.InferenceSession(path, options, providers)
        self._outputs, self._inputs = list(outputs), model.inputs
        place = self._session.get_providers()[0].removesuffix("ExecutionProvider")
        self.name = f"ONNX Runtime {runtime.__version__} ({place})"

    def prepared(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        if missing := [name for name in self._inputs if name not in feeds]:
            raise InputError(f"the reference has an input {missing[0]!r}, which the engine has not")
        return {name: np.asarray(feeds[name], x.dtype) for name, x in self._inputs.items()}

    def call(self, prepared: Mapping[str, Array]) -> list[Any]:
        return self._session.run(self._outputs, prepared)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        prepared = self.prepared(feeds)
        with _refusals():
            results = zip(self._outputs, self.call(prepared), strict=True)
        return {name: x for name, x in results if isinstance(x, np.ndarray)}


def original_model(engine: Engine) -> Model:
    """The model inside an engine, if its weights are still near enough to the exported ones."""
    model = Model.inside(engine)
    narrowed = [
        stored
        for name, value in model.onnx.graph.initializers.items()
        if value.const_value
        and (stored := model.weights[name].dtype) != value.const_value.dtype.numpy()
    ]
    if any(dtype.itemsize == 1 or not is_float(dtype) for dtype in narrowed):
        raise InputError(
            "the engine's weights are quantized, so it cannot supply the reference model",
            hint="give the ONNX file that it was built from, with --against MODEL.onnx",
        )
    if narrowed:
        log.warning("the reference has the engine's rounded weights; --against MODEL.onnx has not")
    return model


def _imported() -> Any:
    """The real package even behind the stand-in, since Tempra would always agree with itself."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    require("compare", "onnxruntime")
    import onnxruntime

    real_package = getattr(onnxruntime, "__tempra_real_package__", None)
    return real_package() if real_package else onnxruntime


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # its errors share no base class
        raise ModelError(
            f"ONNX Runtime cannot run this: {str(error).strip()[:400]}",
            hint="compare against another engine or saved outputs instead",
        ) from error
