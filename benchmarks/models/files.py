"""The models as ONNX files, which are exported when they are first needed."""

import logging
import tempfile
import warnings
from pathlib import Path

import onnx
from filelock import FileLock

from benchmarks.measuring.workers import in_own_process
from benchmarks.models import MODELS
from benchmarks.models.model import Model
from benchmarks.reporting.console import note

EXPORTERS = ("dynamo", "script")


def exported(
    folder: Path, name: str, exporter: str = "dynamo", batch: int = 1, model: Model | None = None
) -> Path:
    """The file of `model`, by default the one of that name. Several processes may ask at once."""
    model = model or MODELS[name]
    exporter = model.exporter or exporter
    path = folder / exporter / (f"{name}-{batch}.onnx" if model.fixed else f"{name}.onnx")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            # The exporter would take a free size of 1 for a constant.
            in_own_process(_export, model, exporter, batch if model.fixed else 2, path)
            note(f"exported {path}")
    return path


def with_free_sides(path: Path) -> Path:
    model = onnx.load(path, load_external_data=False)
    del model.graph.value_info[:]
    _, _, height, width = model.graph.input[0].type.tensor_type.shape.dim
    height.dim_param, width.dim_param = "height", "width"
    free = path.with_stem(f"{path.stem}-free-sides")
    onnx.save(model, free)
    return free


def silence_exporter() -> None:
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)


def _export(model: Model, exporter: str, batch: int, path: Path) -> None:
    import torch

    from benchmarks.models.networks import Adapter, network

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    silence_exporter()

    module, feeds = network(model), model.feeds(model.sizes(batch))
    free = {
        name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
        for name, shape in model.inputs.items()
    }
    settings = {"dynamo": True} if exporter == "dynamo" else {"dynamo": False, "opset_version": 17}
    if not model.fixed and exporter == "dynamo":
        shapes = tuple(free.values())  # To the exporter, an adapter's `*inputs` are one argument.
        settings["dynamic_shapes"] = (shapes,) if isinstance(module, Adapter) else shapes
    elif not model.fixed:
        settings["dynamic_axes"] = free

    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        torch.onnx.export(
            module,
            tuple(torch.from_numpy(array) for array in feeds.values()),
            Path(staging) / path.name,
            input_names=list(feeds),
            output_names=list(model.outputs),
            verbose=False,
            **settings,
        )
        # The model moves after its weights, so an interrupted export never looks finished.
        for file in sorted(Path(staging).iterdir(), key=lambda file: file.name == path.name):
            file.replace(path.with_name(file.name))
