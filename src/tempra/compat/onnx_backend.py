"""The standard `onnx.backend` interface. This module itself serves as a backend.

    from tempra.compat import onnx_backend

    outputs = onnx_backend.prepare(model, "CUDA").run([x])

Keywords of `prepare` go to `tempra.build`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tempra.api import Engine, build
from tempra.errors import DeviceError, Error, InputError

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._outputs = base.namedtupledict("Outputs", [x.name for x in engine.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a mapping, a list in the model's order, or one array. Results index by name too."""
        if kwargs:
            raise InputError(f"run takes no options, but was given {sorted(kwargs)}")
        feeds = _by_name([x.name for x in self.engine.inputs], inputs)
        return self._outputs(*self.engine.run(feeds).values())


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> _Prepared:
        return _Prepared(build(model, device=device.lower(), **kwargs))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether it builds, which takes a build to find out."""
        try:
            cls.prepare(model, device, **{"optimization_level": 0} | kwargs)
        except Error:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,  # Tempra infers the outputs' types
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """The opset is the keyword `opset_version`, and by default the newest."""
        feeds = _by_name([name for name in node.input if name], inputs)
        typed = [_declared(name, np.asarray(feed)) for name, feed in feeds.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opsets = {node.domain: 1, "": kwargs.pop("opset_version", onnx.defs.onnx_opset_version())}
        model = helper.make_model(
            helper.make_graph([node], "node", typed, outputs),
            opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        )
        return cls.run_model(model, feeds, device, **kwargs)

    @classmethod
    @functools.cache
    def supports_device(cls, device: str) -> bool:
        try:
            cls.run_node(helper.make_node("Identity", ["x"], ["y"]), np.zeros(1), device)
        except (DeviceError, InputError):
            return False
        return True


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    given = inputs if isinstance(inputs, (list, tuple)) else [inputs]
    if len(given) != len(names):
        raise InputError(f"{len(given)} arrays were given for the inputs {list(names)}")
    return dict(zip(names, given, strict=True))


def _declared(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, code, array.shape)


is_compatible, prepare, supports_device = (
    Backend.is_compatible,
    Backend.prepare,
    Backend.supports_device,
)
run_model, run_node = Backend.run_model, Backend.run_node
