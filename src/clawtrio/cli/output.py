"""How commands print. Whatever was stored or streamed is text here, and cannot drive the terminal."""

from __future__ import annotations

import os
import re
import sys
import time
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Final

import click
import msgspec

from clawtrio.cli.benchmark.display import printable
from clawtrio.jsontext import well_formed

MIN_CUT_CELLS: Final = 12
_C1_CONTROLS: Final = re.compile(rb"\xc2([\x80-\x9f])")
_AGES: Final = (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1))


def say(text: str = "") -> None:
    click.echo(printable(well_formed(text)))


def print_json(value: object) -> None:
    print_encoded(msgspec.json.format(msgspec.json.encode(value, enc_hook=lambda path: well_formed(str(path)))))


def print_encoded(encoded: bytes) -> None:
    """JSON need not escape every character that a terminal acts on, so this does."""
    click.echo(_C1_CONTROLS.sub(lambda found: rb"\u%04x" % ord(found[1]), encoded))


def print_result(value: object, as_json: bool, words: str) -> None:
    if as_json:
        print_json(value)
    else:
        say(words)


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that begins with `>` sets its column to the right. None is an empty cell.

    On a terminal the last column is cut to fit. If that is not enough, each row becomes a list of fields.
    """
    cells = [[name.lstrip(">") for name in heading], *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    room = _columns() - sum(widths[:-1]) - 2 * (len(widths) - 1)
    if widths[-1] > room:
        if not heading[-1] and room >= -2:  # A chart has no heading, and would lie if it were cut.
            cells, heading, widths = [row[:-1] for row in cells], heading[:-1], widths[:-1]
        elif room >= MIN_CUT_CELLS and not heading[-1].startswith(">"):
            cells, widths[-1] = [[*row[:-1], _cut(row[-1], room)] for row in cells], room
        else:
            say("\n\n".join(_stacked(cells[0], row) for row in cells[1:]))
            return

    def padded(text: str, name: str, width: int) -> str:
        padding = " " * (width - _width(text))
        return padding + text if name.startswith(">") else text + padding

    head, *body = ("  ".join(map(padded, row, heading, widths)).rstrip() for row in cells)
    click.secho(head, bold=True)
    say("\n".join(body))


def _columns() -> int:
    return (sys.stdout.isatty() and os.get_terminal_size(sys.stdout.fileno()).columns) or sys.maxsize


def _stacked(names: Sequence[str], row: Sequence[str]) -> str:
    width = max(map(len, names))
    cells = [*row[:-1], _cut(row[-1], max(_columns() - width - 2, MIN_CUT_CELLS))]
    return "\n".join(f"{name:{width}}  {cell}" for name, cell in zip(names, cells, strict=True) if name and cell)


def _cut(text: str, width: int) -> str:
    if _width(text) <= width:
        return text
    text = text[:width]
    while _width(text) >= width:
        text = text[:-1]
    return text + "…"


def print_fields(**fields: object) -> None:
    """One a line, without those that are None."""
    named = {name.replace("_", " ").capitalize(): value for name, value in fields.items() if value is not None}
    width = max(map(len, named))
    say("\n".join(f"{name:{width}}  {_cell(value)}" for name, value in named.items()))


def _cell(value: object) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else re.sub(r"[\n\t]", " ", str(value))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text if not unicodedata.combining(char))


def one_line(text: str, max_chars: int) -> str:
    line = " ".join(text.lstrip()[: 8 * max_chars].split())
    return line if len(line) <= max_chars else line[: max_chars - 1] + "…"


def duration(ms: float) -> str:
    return next((f"{ms // 1000 // seconds:.0f} {unit}" for unit, seconds in _AGES if ms >= seconds * 1000), "0 s")


def ago(epoch_ms: int | None) -> str:
    return f"{duration(time.time() * 1000 - epoch_ms)} ago" if epoch_ms else ""
