"""From a file and the options given to an engine."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tempra
from tempra.api import is_engine
from tempra.cli.profiles import parse_profile
from tempra.cli.terminal import library_warnings, progress_bar
from tempra.errors import InputError

_LOAD_OPTIONS = ("device", "threads")


def build_engine(model: Path, **options: Any) -> tempra.Engine:
    """Compile a model. Options are named after their flags, and None means not given."""
    settings = _given(options)
    if "profile" in settings:
        settings["profiles"] = [parse_profile(text) for text in settings.pop("profile")]
    with library_warnings(), progress_bar() as progress:
        return tempra.build(model, progress=progress, **settings)


def open_engine(source: Path, **options: Any) -> tempra.Engine:
    """Load an engine, or compile a model."""
    if not is_engine(source):
        return build_engine(source, **options)
    settings = _given(options)
    refused = [f"--{name.replace('_', '-')}" for name in settings if name not in _LOAD_OPTIONS]
    if refused:
        raise InputError(
            f"{source} is already built, so {', '.join(refused)} would have no effect",
            hint="give the ONNX model instead, or leave out the build options",
        )
    with library_warnings():
        return tempra.load(source, **settings)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
