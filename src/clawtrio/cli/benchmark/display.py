"""Plain tables and a line of progress."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click


def printable(text: str) -> str:
    """Without the control characters by which a stored text could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text.replace("\r\n", "\n"))


def table(rows: list[list[str]]) -> str:
    """The first column is set to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return printable("\n".join(lines))


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Yields a function that replaces one line on stderr, if that is a terminal."""

    def show(text: str) -> None:
        if sys.stderr.isatty():
            click.echo(f"\r\x1b[K{text}", err=True, nl=False)

    try:
        yield show
    finally:
        show("")
