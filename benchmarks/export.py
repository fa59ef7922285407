"""The zoo as ONNX files, with the batch and the sequence length left free."""

import itertools
import logging
import tempfile
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx

from benchmarks import machine
from benchmarks.console import note
from benchmarks.workers import WorkerError, in_own_process
from benchmarks.zoo import MODELS, TextModel, VisionModel

EXPORTERS = ("dynamo", "script")


def onnx_path(folder: Path, exporter: str, name: str) -> Path:
    return folder / exporter / f"{name}.onnx"


def export_missing(folder: Path, exporters: Iterable[str], names: Iterable[str]) -> None:
    """Export what the folder lacks. A model that fails stays missing, and fails its own cases."""

    def export_if_missing(exporter: str, name: str) -> None:
        path = onnx_path(folder, exporter, name)
        if path.exists():
            return
        try:
            in_own_process(export_one, MODELS[name], exporter, path)
        except WorkerError as error:
            note(f"could not export {path}: {error}")
        else:
            note(f"exported {path}")

    with ThreadPoolExecutor(machine.cores()) as pool:
        jobs = [pool.submit(export_if_missing, *job) for job in itertools.product(exporters, names)]
    for job in jobs:
        job.result()


def with_free_sides(path: Path) -> Path:
    model = onnx.load(path, load_external_data=False)
    del model.graph.value_info[:]
    _, _, height, width = model.graph.input[0].type.tensor_type.shape.dim
    height.dim_param, width.dim_param = "height", "width"
    free = path.with_stem(f"{path.stem}-free-sides")
    onnx.save(model, free)
    return free


def export_one(model: VisionModel | TextModel, exporter: str, path: Path) -> None:
    import torch

    from benchmarks.networks import network

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)

    sizes = model.sizes(batch=2)  # The exporter would take a size of 1 for a constant.
    feeds, axes = model.feeds(sizes), dict(enumerate(sizes))
    if exporter == "dynamo":
        settings = {"dynamo": True, "dynamic_shapes": tuple(axes for _ in feeds)}
    else:
        settings = {
            "dynamo": False,
            "dynamic_axes": dict.fromkeys(feeds, axes),
            "opset_version": 17,
        }

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        torch.onnx.export(
            network(model),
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
