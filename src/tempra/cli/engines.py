"""From a file and the options given to an engine."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tempra
from tempra.api import is_engine
from tempra.cli.groups import flag, given
from tempra.cli.options import Building, Loading
from tempra.cli.profiles import parse_profile
from tempra.cli.terminal import library_warnings, progress_bar
from tempra.errors import InputError


def build_engine(model: Path, loading: Loading, building: Building) -> tempra.Engine:
    settings = given(building)
    if "range" in settings:
        settings["profiles"] = [parse_profile(text) for text in settings.pop("range")]
    with library_warnings(), progress_bar() as progress:
        return tempra.build(model, progress=progress, **load_options(loading), **settings)


def open_engine(source: Path, loading: Loading, building: Building) -> tempra.Engine:
    """Load an engine, or compile a model."""
    if not is_engine(source):
        return build_engine(source, loading, building)
    refuse_building(source, building)
    with library_warnings():
        return tempra.load(source, **load_options(loading))


def engine_bytes(source: Path, device: str, building: Building) -> bytes:
    """An engine for other machines to load. A saved one need not fit this machine."""
    if is_engine(source):
        refuse_building(source, building)
        return source.read_bytes()
    return build_engine(source, Loading(device), building).to_bytes()


def load_options(loading: Loading) -> dict[str, Any]:
    return given(loading)


def refuse_building(source: Path, building: Building) -> None:
    if refused := given(building):
        raise InputError(
            f"{source} is already built, so {', '.join(map(flag, refused))} would have no effect",
            hint="give the ONNX model instead, or leave out the build options",
        )
