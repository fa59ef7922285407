"""An engine as a CMake project: the template's files, the generated ones, weights and samples."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tempra._version import __version__
from tempra.api import Engine, programs
from tempra.api.view import EngineView
from tempra.errors import InputError, listed
from tempra.export.codegen.model import generated_files
from tempra.export.folder import Contents, write_folder
from tempra.export.samples import Sample, computed_samples, samples_file
from tempra.export.weights import WeightsFile
from tempra.plugins.failures import PluginError
from tempra.plugins.library import include_folder
from tempra.plugins.registry import Identity, get_plugin_registry
from tempra.program.plugin_call import plugin_calls
from tempra.program.records import Program

TEMPLATE = Path(__file__).parent / "template"
PLACEHOLDER = "tempra_model_NAME"  # in the template's paths and texts


def write_project(
    engine: Engine,
    folder: str | os.PathLike[str],
    *,
    name: str | None = None,
    samples: Sequence[Mapping[str, Any]] | None = None,
) -> str:
    """Write a CMake project that builds the engine, with all its targets, as a C library.

    Args:
        engine: A built or loaded engine, which this machine need not be able to run.
        folder: An earlier export there is replaced. Nothing else is, nor any file that was edited.
        name: Letters, digits and underscores. By default it is made from the folder's.
        samples: Feeds for the project's own test. By default, seeded ones for each profile.

    Returns:
        "tempra_model_" and the name: that of the library, of its header and of its one function.
    """
    if not isinstance(engine, Engine):
        raise InputError(f"expected an engine, not a {type(engine).__name__}")
    if isinstance(samples, Mapping):
        raise InputError("`samples` is a list of feeds", hint="give [feeds] for a single one")
    model = model_name(Path(folder), name)
    files = library_files(engine, model)
    write_folder(Path(folder), files | sample_files(engine, computed_samples(engine, samples)))
    return model


def model_name(folder: Path, name: str | None) -> str:
    if name is None:
        name = re.sub(r"\W+", "_", folder.resolve().name, flags=re.ASCII)[:64] or "_"
    if not isinstance(name, str) or not re.fullmatch(r"\w{1,64}", name, re.ASCII):
        raise InputError(
            f"{name!r} cannot be the name of a C library",
            hint="use up to 64 letters, digits and underscores",
        )
    return PLACEHOLDER.replace("NAME", name)


def library_files(engine: Engine, model: str) -> dict[str, Contents]:
    if missing := engine.missing_weights:
        raise InputError(
            f"the engine is stripped, and still lacks {listed(missing)}",
            hint="refit it before exporting it",
        )
    file = EngineView(engine).file
    decoded = [stored.decoded() for stored in programs.current(file)]
    plugins, weights = _plugin_libraries(decoded), WeightsFile(file.durable.weights)
    generated = generated_files(model, file, decoded, weights)
    files = _template(model) | plugins | {f"generated/{name}": x for name, x in generated.items()}
    return {path: [x] for path, x in files.items()} | {"weights.bin": list(weights.pieces())}


def sample_files(engine: Engine, samples: Sequence[Sample]) -> dict[str, Contents]:
    return {"samples.bin": list(samples_file(engine, samples))}


def _template(model: str) -> dict[str, bytes]:
    def filled(text: str) -> str:
        return text.replace(PLACEHOLDER, model).replace("@TEMPRA_RELEASE@", __version__)

    paths = {x.relative_to(TEMPLATE).as_posix(): x for x in TEMPLATE.rglob("*") if x.is_file()}
    paths["include/tempra_plugin.h"] = include_folder() / "tempra_plugin.h"
    return {filled(name): filled(path.read_text("utf-8")).encode() for name, path in paths.items()}


def _plugin_libraries(decoded: Sequence[Program]) -> dict[str, bytes]:
    """Copies of the libraries that the programs call. A plugin in Python cannot come along."""
    paths: dict[Path, None] = {}
    for call in (call for program in decoded for call in plugin_calls(program.script)):
        identity = Identity(call.plugin.name, call.plugin.version, call.plugin.namespace)
        if not (path := get_plugin_registry().library_of(identity)):
            raise PluginError(
                f"{call.node}: {identity} runs in Python, so it cannot be exported",
                hint="write it as a fused plugin, as Triton kernels or as a C library",
            )
        paths[Path(path)] = None
    # A library that was loaded by its bare name is a system's, so it is not copied.
    return {f"plugins/{n}-{x.name}": x.read_bytes() for n, x in enumerate(paths) if x.is_absolute()}
