"""Markdown that arrives in pieces. Each block is drawn once, so a reply costs in proportion to its length."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import ClassVar, Final

from markdown_it import MarkdownIt
from msgspec import Struct
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.markdown import Markdown, TableElement
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from clawtrio.cli.benchmark.display import printable

MAX_PREVIEW_CHARS: Final = 1500
MAX_MARKED_UP_CHARS: Final = 20_000
"""A longer block is drawn as plain text: some markup takes time in the square of its length."""

_FENCE: Final = re.compile(r"(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)")
_LIST_ITEM: Final = re.compile(r"(?:[-*+]|\d{1,9}[.)])\s")
_BULLET: Final = re.compile(r"[-*+]\s")
_THEME: Final = "ansi_dark"  # The terminal's own colours, which suit its background.
_PARSER: Final = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])


class Block(Struct, frozen=True):
    text: str
    language: str | None = None
    """Set for lines of fenced code."""
    is_apart: bool = True
    """Whether a blank line stands before it."""


class Blocks:
    """Cuts a stream where no later text can change how the earlier text looks."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._open_line = ""
        self._fence = ""
        self._language: str | None = None
        self._is_apart = True

    def feed(self, text: str) -> Iterator[Block]:
        *whole, rest = text.split("\n")
        for line in whole:
            line, self._open_line = (self._open_line + line).removesuffix("\r"), ""
            yield from self._take_code(line) if self._fence else self._take_prose(line)
        self._open_line += rest
        if self._fence and self._lines:
            yield from self._cut(next_is_apart=False)

    def finish(self) -> Iterator[Block]:
        if self._open_line:
            yield from self.feed("\n")
        yield from self._cut()
        self._fence, self._language = "", None

    def preview(self) -> Block:
        """The end of what has not been cut off yet."""
        text = "\n".join([*self._lines[-50:], self._open_line[-MAX_PREVIEW_CHARS:]])
        return Block(text[-MAX_PREVIEW_CHARS:], self._language, self._is_apart)

    def _take_code(self, line: str) -> Iterator[Block]:
        if line.lstrip(" ").startswith(self._fence) and not line.strip().strip(self._fence[0]) and line[:4].strip():
            yield from self._cut()
            self._fence, self._language = "", None
        else:
            self._lines.append(line)

    def _take_prose(self, line: str) -> Iterator[Block]:
        if fence := _FENCE.match(line):
            yield from self._cut()
            self._fence, self._language = fence[1], fence[2] or "text"
            return
        if self._lines and line[:1].strip():
            if not self._lines[-1].strip():
                yield from self._cut()
            elif _BULLET.match(line) and _LIST_ITEM.match(self._lines[0]):
                yield from self._cut(next_is_apart=False)
        if self._lines or line.strip():
            self._lines.append(line)

    def _cut(self, next_is_apart: bool = True) -> Iterator[Block]:
        if self._lines:
            yield Block("\n".join(self._lines), self._language, self._is_apart)
        self._lines, self._is_apart = [], next_is_apart


def draw_block(console: Console, block: Block) -> str:
    text = printable(block.text)
    if len(text) > MAX_MARKED_UP_CHARS:
        drawn = text.rstrip("\n") + "\n"
    elif block.language:
        code = Syntax(text, block.language, theme=_THEME, word_wrap=True, padding=(0, 0, 0, 2))
        drawn = draw(console, code)
    else:
        drawn = draw(console, _prose(text)).strip("\n") + "\n"
    return "\n" + drawn if block.is_apart else drawn


class _FoldingTable(TableElement):
    """Rich would cut off a word that is wider than its column."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Prose(Markdown):
    elements: ClassVar = {**Markdown.elements, "table_open": _FoldingTable}


def _prose(text: str) -> Markdown:
    """Unlike rich's own reading, this keeps `<tags>` and line breaks, as people expect of a chat."""
    prose = _Prose("", code_theme=_THEME, hyperlinks=False)
    prose.parsed = _PARSER.parse(text)
    for token in (child for parent in prose.parsed for child in parent.children or ()):
        if token.type == "softbreak":
            token.type = "hardbreak"
    return prose


def draw_line(console: Console, text: str, style: str) -> str:
    return draw(console, Text(printable(text), style))


def draw(console: Console, renderable: RenderableType) -> str:
    """Text is made harmless last, since Markdown can spell a control character as `%1B` or `&#12;`."""
    lines = []
    for segments in console.render_lines(renderable, pad=False):
        while segments and not segments[-1].text.strip():
            segments.pop()
        segments[-1:] = [Segment(last.text.rstrip(), last.style) for last in segments[-1:]]  # Rich pads its lines.
        lines.append("".join(_styled(console, segment) for segment in segments if not segment.control))
    return "\n".join(lines) + "\n"


def _styled(console: Console, segment: Segment) -> str:
    text, style = printable(segment.text), segment.style
    if style is None:
        return text
    return (style.without_color if console.no_color else style).update_link(None).render(text)
