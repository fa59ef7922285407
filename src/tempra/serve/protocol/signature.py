"""What REST and gRPC have in common: a model's metadata, and the checks of a request's tensors."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tempra._version import __version__
from tempra.api import Binding
from tempra.errors import InputError, ShapeError, choose_from

SERVER_METADATA = {
    "name": "tempra",
    "version": __version__,
    "extensions": ["binary_tensor_data", "model_configuration"],
}
DATATYPES: dict[np.dtype, str] = {
    np.dtype(bool): "BOOL",
    np.dtype(ml_dtypes.bfloat16): "BF16",
    **{np.dtype(f"float{bits}"): f"FP{bits}" for bits in (16, 32, 64)},
    **{
        np.dtype(f"{kind}{bits}"): f"{kind}{bits}".upper()
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}
# These change what a tensor means. The protocol lets a server ignore all other parameters.
_UNSUPPORTED_PARAMETERS = ("shared_memory_region", "classification")
_MOST_RANK, _MOST_SIZE = 32, 2**40


@dataclass(slots=True)
class Inference:
    """A request that has been read and checked."""

    id: str | None
    feeds: dict[str, np.ndarray]
    outputs: list[str]
    timeout: float | None  # In seconds.
    in_binary: Collection[str] = ()  # The outputs that REST is to send as bytes.


class ModelSignature:
    def __init__(self, name: str, inputs: Sequence[Binding], outputs: Sequence[Binding]) -> None:
        self.name = name
        self.metadata: dict[str, Any] = {
            "name": name,
            "versions": ["1"],
            "platform": "tempra_engine",
            "inputs": [*map(_described, inputs)],
            "outputs": [*map(_described, outputs)],
        }
        self._dtypes = {x.name: x.dtype for x in inputs}
        self._outputs = [x.name for x in outputs]

    @property
    def config(self) -> dict[str, Any]:
        """Triton's form of the metadata. With a `max_batch_size` of 0, `dims` are whole shapes."""

        def tensors(kind: str) -> list[dict[str, Any]]:
            return [
                {"name": x["name"], "data_type": f"TYPE_{x['datatype']}", "dims": x["shape"]}
                for x in self.metadata[kind]
            ]

        return {
            "name": self.name,
            "platform": self.metadata["platform"],
            "backend": "tempra",
            "max_batch_size": 0,
            "input": tensors("inputs"),
            "output": tensors("outputs"),
        }

    def input_dtype(self, name: str, datatype: str, shape: Sequence[int]) -> np.dtype:
        """Check how a request describes one of the inputs that `check_inputs` has passed."""
        dtype = self._dtypes[name]
        if datatype != DATATYPES[dtype]:
            raise InputError(
                f"input {name!r} must have the datatype {DATATYPES[dtype]}, not {datatype}"
            )
        # Zeros are left out of the product, since NumPy refuses a huge shape even if it is empty.
        if (
            len(shape) > _MOST_RANK
            or min(shape, default=0) < 0
            or math.prod(filter(None, shape)) > _MOST_SIZE
        ):
            raise ShapeError(f"input {name!r} cannot have the shape {shape[: _MOST_RANK + 1]}")
        return dtype

    def in_order(self, given: Sequence[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """The feeds, once each is known to be there."""
        feeds = dict(given)
        if missing := [name for name in self._dtypes if name not in feeds]:
            raise InputError(f"the request lacks the input {missing[0]!r}")
        return {name: feeds[name] for name in self._dtypes}

    def check_inputs(self, names: Sequence[str]) -> None:
        _check_names("input", names, self._dtypes)

    def outputs(self, asked: list[str]) -> list[str]:
        _check_names("output", asked, self._outputs)
        return asked or self._outputs


def check_parameters(tensor: str, parameters: Collection[str]) -> None:
    for name in _UNSUPPORTED_PARAMETERS:
        if name in parameters:
            raise InputError(f"the parameter {name!r} of {tensor!r} is not supported")


def timeout_seconds(microseconds: Any) -> float | None:
    """Triton's `timeout` parameter, in which 0 means none."""
    if microseconds is None:
        return None
    if type(microseconds) is not int or not 0 <= microseconds < 2**64:
        raise InputError(f"the timeout must be a count of microseconds, not {microseconds!r:.50}")
    return microseconds / 1e6 or None


def from_bytes(
    name: str, raw: bytes | memoryview, dtype: np.dtype, shape: Sequence[int]
) -> np.ndarray:
    if len(raw) != (size := math.prod(shape) * dtype.itemsize):
        raise ShapeError(f"input {name!r} of shape {shape} takes {size} bytes, but {len(raw)} came")
    if dtype.kind == "b":  # Kernels rely on a bool being 0 or 1.
        return np.frombuffer(raw, np.uint8).astype(bool).reshape(shape)
    return np.frombuffer(raw, dtype).reshape(shape)


def bytes_of(array: np.ndarray) -> memoryview:
    """In place, if the array is contiguous."""
    return array.ravel().view(np.uint8).data


def _described(binding: Binding) -> dict[str, Any]:
    if binding.dtype not in DATATYPES:
        raise InputError(f"{binding.name!r} is {binding.dtype}, which the protocol cannot carry")
    shape = [size if isinstance(size, int) else -1 for size in binding.shape]
    return {"name": binding.name, "datatype": DATATYPES[binding.dtype], "shape": shape}


def _check_names(kind: str, names: Sequence[str], known: Collection[str]) -> None:
    seen = set()
    for name in names:
        if name not in known:
            hint = choose_from(name[:200], known)
            raise InputError(f"the model has no {kind} {name[:200]!r}", hint=hint)
        if name in seen:
            raise InputError(f"the request has the {kind} {name!r} more than once")
        seen.add(name)
