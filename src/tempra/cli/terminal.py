"""What the commands print. Names come from models, so nothing here is read as markup."""

import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

_results = Console(markup=False, emoji=False, highlight=False)
_messages = Console(markup=False, emoji=False, highlight=False, stderr=True)


def say(line: str) -> None:
    _results.print(_printable(line), soft_wrap=True)


def show_json(result: object, indent: int | None = 2) -> None:
    sys.stdout.write(json.dumps(result, indent=indent) + "\n")
    sys.stdout.flush()


def complain(label: str, message: str) -> None:
    text = "\n".join(_printable(line) for line in message.split("\n"))
    _messages.print(Text.assemble((f"{label}: ", "bold red"), text), soft_wrap=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None)
    for row in rows:
        table.add_row(*(Text(_printable(cell)) for cell in row))
    # A file or a pipe has no width to fit, and its reader wants each row on one line.
    console = _results if _results.is_terminal else Console(width=10_000)
    console.print(table)


def describe_shape(shape: Iterable[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """A callback for `tempra.build` that draws a bar, if there is a terminal to draw on."""
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=_messages,
        transient=True,
        disable=not _messages.is_terminal,
    ) as bar:
        task = bar.add_task("starting", total=None)

        def update(phase: str, done: int, total: int) -> None:
            bar.update(task, description=phase, completed=done, total=total)

        yield update


@contextmanager
def library_warnings() -> Iterator[None]:
    """Show the library's warnings, above the progress bar if there is one."""
    logger, handler = logging.getLogger("tempra"), _MessageHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.levelname.lower(), record.getMessage())


def _printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
