"""The `tempra` command.

Every subcommand is loaded to answer `--help`, so each imports NumPy, Rich and the library inside
its function, not at the top of its file.
"""

import logging
import sys
from typing import Annotated, NoReturn

import typer

from tempra._version import __version__
from tempra.cli.commands.bench import bench
from tempra.cli.commands.build import build
from tempra.cli.commands.cache import cache
from tempra.cli.commands.compare import compare
from tempra.cli.commands.compat import PASSED_ON, compat
from tempra.cli.commands.debug import debug
from tempra.cli.commands.export import export
from tempra.cli.commands.generate import generate
from tempra.cli.commands.inspect import inspect
from tempra.cli.commands.run import run
from tempra.cli.commands.serve import ServeCommand, serve
from tempra.errors import Error

USER_MISTAKE = 2

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (build, export, run, generate, bench, compare, inspect, debug, cache):
    app.command()(_command)
app.command(cls=ServeCommand)(serve)
app.command(context_settings=PASSED_ON)(compat)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"tempra {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Say what the build assumes and declines.")
    ] = False,
) -> None:
    """Compile ONNX models into engines for the CPU or an NVIDIA GPU, and run them."""
    from tempra.cli.terminal import show_log

    show_log(logging.DEBUG if verbose else logging.WARNING)


def main() -> None:
    try:
        app(prog_name="tempra")
    except Error as error:
        _fail(str(error))
    except MemoryError as error:
        _fail(f"out of memory: {error}\n  use smaller shapes")
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _fail(message: str) -> NoReturn:
    from tempra.cli.terminal import complain

    complain("error", message)
    sys.exit(USER_MISTAKE)
