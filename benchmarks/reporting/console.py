"""Progress goes to standard error as it happens, and leaves standard output to the Markdown."""

import sys
import time
from collections.abc import Iterable, Sequence

_BEGAN = time.monotonic()


def note(line: str) -> None:
    sys.stderr.write(f"[{time.monotonic() - _BEGAN:4.0f} s] {line}\n")


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table that also lines up as plain text."""
    body = list(rows)
    widths = [max(3, *map(len, column)) for column in zip(headings, *body, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        f"| {' | '.join(map(str.ljust, row, widths))} |" for row in [headings, rule, *body]
    )


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], facts: dict[str, str], method: str = ""
) -> None:
    """A command's results, how they were measured, and on what."""
    print(*filter(None, [markdown_table(headings, rows), method, sentence(facts)]), sep="\n\n")


def sentence(facts: dict[str, str]) -> str:
    return "; ".join(f"{name} {value}" for name, value in facts.items()) + "."
