"""What the commands print. Names come from models, so nothing here is read as markup."""

import dataclasses
import json
import logging
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

_results = Console(markup=False, emoji=False, highlight=False)
_messages = Console(markup=False, emoji=False, highlight=False, stderr=True)


def say(line: str) -> None:
    _results.print(_printable(line), soft_wrap=True)


def stream_text(pieces: Iterable[str]) -> None:
    """Print each piece as it comes, with its own line ends and tabs, and then end the line."""
    for piece in pieces:
        sys.stdout.write("".join(x if x.isspace() or x >= "\xa0" else _printable(x) for x in piece))
        sys.stdout.flush()
    sys.stdout.write("\n")


def show_json(result: object, indent: int | None = 2) -> None:
    sys.stdout.write(json.dumps(_plain(result), indent=indent) + "\n")
    sys.stdout.flush()


def announce(step: str) -> None:
    """Progress that also reaches a log, where no bar is drawn."""
    _messages.print(f"{_printable(step)}...", style="dim", soft_wrap=True)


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


def describe_some(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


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


def show_log(level: int) -> None:
    """Show the library's messages, above the progress bar if there is one."""
    logger = logging.getLogger("tempra")
    logger.setLevel(level)
    logger.handlers = [_MessageHandler()]


class _MessageHandler(logging.Handler):
    """A command may build several times, and says each thing once."""

    def __init__(self) -> None:
        super().__init__()
        self._said = deque[str](maxlen=64)

    def emit(self, record: logging.LogRecord) -> None:
        if (message := self.format(record)) not in self._said:
            self._said.append(message)
            complain(record.levelname.lower(), message)


def _plain(item: object) -> object:
    """Strict JSON has no infinity or NaN, so they become "inf" and "nan"."""
    if dataclasses.is_dataclass(item):
        return _plain(vars(item))
    if isinstance(item, Mapping):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        return [*map(_plain, item)]
    is_odd = isinstance(item, Path) or (isinstance(item, float) and not math.isfinite(item))
    return str(item) if is_odd else item


def _printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
