"""What a model or an engine file holds. Nothing here links or runs an engine's code."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import xxhash

from tempra.api import Binding, Engine, programs
from tempra.api.bindings import Bindings
from tempra.api.loading import read_file
from tempra.api.summary import summarize
from tempra.api.view import EngineView
from tempra.builder.profiles import dimensions
from tempra.errors import Error
from tempra.host import usable_cores
from tempra.importer.model import import_graph
from tempra.importer.walk import label, operator
from tempra.program.engine_file import EngineFile
from tempra.program.plugin_call import plugin_calls
from tempra.program.records import ABI, Program
from tempra.runtime.execution.footprint import context_bytes
from tempra.symbolic.dtypes import Array
from tempra.tools.feeds import optimum
from tempra.tools.inspect.kernels import kernels_of
from tempra.tools.models import Model

Facts = dict[str, Any]

_PLUGIN_FACTS = ("name", "version", "namespace", "device", "tactic")


def inspect_model(model: Model) -> Facts:
    """`problem` is what else would stop the import, when every operator is known."""
    onnx, weights = model.onnx, model.weights
    unsupported, problem = list[str](), None
    try:
        if not (unsupported := [*map(label, model.unreadable().values())]):
            import_graph(onnx, weights, dimensions(model.profiles(None)))
    except Error as error:
        problem = str(error)
    return {
        "kind": "model",
        "name": onnx.graph.name or "",
        "producer": f"{onnx.producer_name or ''} {onnx.producer_version or ''}".strip(),
        "opsets": {domain or "ai.onnx": number for domain, number in onnx.opset_imports.items()},
        "inputs": [_declared(x) for x in onnx.graph.inputs if x.const_value is None],
        "outputs": [*map(_declared, onnx.graph.outputs)],
        "operators": dict(Counter(map(operator, onnx.graph.all_nodes())).most_common()),
        "weights": len(weights),
        "weight_bytes": sum(weight.nbytes for weight in weights.values()),
        "unsupported": unsupported,
        "problem": problem,
        "tensors": list(model.producers),
    }


def inspect_file(path: str | os.PathLike[str]) -> Facts:
    """Of several programs, the first that this release can read is described."""
    file = read_file(path)
    readable = programs.current(file)
    facts = _engine_facts(file, readable[0].decoded() if readable else None, usable_cores())
    return facts | {"file_bytes": Path(path).stat().st_size}


def inspect_engine(engine: Engine) -> Facts:
    view = EngineView(engine)
    return _engine_facts(view.file, view.program, view.threads)


def fingerprint(program: Program) -> str:
    """A hash of the kernels, by which saved timings are matched to their engine."""
    return xxhash.xxh3_64_hexdigest(b"".join(program.code.binaries))


def bindings(described: Iterable[Binding]) -> list[Facts]:
    return [{"name": x.name, "dtype": x.dtype.name, "shape": list(x.shape)} for x in described]


def statistics(name: str, tensor: Array) -> Facts:
    facts = {"name": name, "dtype": tensor.dtype.name, "shape": list(tensor.shape)}
    if tensor.size == 0:
        return facts
    values = tensor.astype(np.float64)
    with np.errstate(all="ignore"):  # infinities of both signs have no mean; "nan" says so
        return facts | {name: float(getattr(values, name)()) for name in ("min", "mean", "max")}


def _engine_facts(file: EngineFile, program: Program | None, threads: int) -> Facts:
    settings = file.durable.settings
    facts = {
        "kind": "engine",
        "release": file.release,
        "programs": [
            {"target": x.target.name, "abi": x.abi, "readable": x.abi == ABI} for x in file.programs
        ],
        "precision": settings.precision,
        "optimization_level": settings.optimization_level,
        "skipped_rewrites": settings.skipped_rewrites,
        "layers": settings.as_json().get("layers", {}),
        "profiles": settings.profiles,
        "stripped": bool(file.durable.missing),
    }
    if program is None:
        return facts
    points = [{name: (size,) * 3 for name, size in optimum(x).items()} for x in program.profiles]
    return facts | {
        "target": program.target.name,
        "fingerprint": fingerprint(program),
        "inputs": bindings(Bindings.of(program.inputs)),
        "outputs": bindings(Bindings.of(program.outputs)),
        "summary": asdict(summarize(file, program, threads=threads)),
        "context_bytes": [
            {
                "optimum": context_bytes(program, x, threads),
                "most": context_bytes(program, y, threads),
            }
            for x, y in zip(points, program.profiles, strict=True)
        ],
        "plugins": [
            {"node": call.node} | {name: getattr(call.plugin, name) for name in _PLUGIN_FACTS}
            for call in plugin_calls(program.script)
        ],
        "kernels": [*map(asdict, kernels_of(program, optimum(settings.profiles[0])))],
    }


def _declared(value: ir.Value) -> Facts:
    """The type and the shape that the file declares, if it does."""
    is_tensor = isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.UNDEFINED
    dtype = value.dtype.numpy().name if is_tensor and value.dtype else str(value.type or "?")
    sizes = (x if isinstance(x, int) else x.value or "?" for x in value.shape or ())
    return {"name": value.name, "dtype": dtype, "shape": None if value.shape is None else [*sizes]}
