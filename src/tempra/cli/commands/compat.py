"""`tempra compat`."""

import os
import signal
from typing import Annotated

import typer

from tempra.errors import InputError

# All that follows the command's name is its own.
PASSED_ON = {"allow_interspersed_args": False}


def compat(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND ...", show_default=False)],
    onnxruntime: Annotated[
        bool, typer.Option("--onnxruntime", help="Also stand in for the package onnxruntime.")
    ] = False,
) -> None:
    """Run an ONNX Runtime, TensorRT, Polygraphy or TopsInference program on Tempra.

    In the command, and in all that it starts, `import tensorrt` and `import TopsInference` give
    Tempra's facades. With --onnxruntime, so does `import onnxruntime`.

    For example: tempra compat --onnxruntime python app.py
    """
    from tempra.compat.launcher import environment

    variables = environment(onnxruntime=onnxruntime)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited
    try:
        os.execvpe(command[0], command, variables)
    except (OSError, ValueError) as error:
        is_script = command[0].endswith(".py")
        raise InputError(
            f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}",
            hint=f"write: tempra compat python {command[0]}" if is_script else "",
        ) from error
