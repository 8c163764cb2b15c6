"""Markdown in the formats of chat services: text with styled spans, text with marks, and HTML."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Final, NamedTuple

from clawtrio.channels.api import Part, Span
from clawtrio.channels.splitting import units

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

_STYLES: Final = {"strong": "bold", "em": "italic", "s": "strike"}
_LISTS: Final = ("bullet_list_open", "ordered_list_open")
# Other schemes, such as Telegram's `tg:` and Slack's `!channel`, can mention people. Telegram refuses a bare host name.
_WEB_ADDRESS: Final = re.compile(r"https?://[\w-]+\.\w")


class _Run(NamedTuple):
    """Text in one style. `code` and `pre` are never combined with another."""

    text: str
    styles: tuple[str, ...] = ()
    detail: str = ""


def with_spans(markdown: str, *, links: bool) -> Part:
    """Without `links`, a link's address follows its text."""
    runs, spans, at = _flatten(markdown, links), [], 0
    for run in runs:
        length = units(run.text)
        spans += [Span(style, at, length, run.detail) for style in run.styles if run.text.strip()]
        at += length
    return Part("".join(run.text for run in runs), tuple(spans))


def with_marks(
    markdown: str,
    marks: Mapping[str, str],
    escape: Callable[[str], str] = str,
    link: Callable[[str, str], str] | None = None,
) -> Part:
    """`marks` holds what stands on both sides of each style. `link` is given a text and an address."""
    pieces = []
    for run in _flatten(markdown, links=link is not None):
        text = escape(run.text)
        words = text.strip()
        if run.styles == ("pre",):
            pieces.append(f"{marks['pre']}\n{text}\n{marks['pre']}" if "pre" in marks else text)
        elif words:
            marked = link(words, escape(run.detail)) if link and "link" in run.styles else words
            for style in run.styles:
                marked = f"{marks.get(style, '')}{marked}{marks.get(style, '')}"
            pieces.append(text.replace(words, marked, 1))  # A mark counts only if it touches a word.
        else:
            pieces.append(text)
    return Part("".join(pieces))


def as_html(markdown: str) -> str:
    """HTML in the Markdown stays text, and an image becomes a link. Empty if the Markdown is nested too deeply."""
    parser = _parser().disable("image")
    tokens = _parse(parser, markdown)
    return str(parser.renderer.render(tokens, parser.options, {})).strip()


def as_forwarded(text: str) -> str:
    """Somebody else's words are not the sender's command."""
    return "[Forwarded]\n" + "\n".join(f"> {line}" for line in text.splitlines())


def _parser() -> MarkdownIt:
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["strikethrough", "table"])
    return parser.disable("reference")  # Its definition may be in another message.


def _parse(parser: MarkdownIt, markdown: str) -> list[Token]:
    """Nothing if the parser may have left out text, as it does from a certain depth."""
    tokens = parser.parse(markdown)
    return [] if any(token.level + 1 >= parser.options["maxNesting"] for token in tokens) else tokens


def _flatten(markdown: str, links: bool) -> list[_Run]:
    if not (tokens := _parse(_parser(), markdown)):
        return [_Run(markdown)]
    alike = groupby(_blocks(tokens, re.split(r"\r\n?|\n", markdown), links), key=lambda run: run[1:])
    return [_Run("".join(run.text for run in runs), *style) for style, runs in alike]


def _blocks(tokens: list[Token], lines: list[str], links: bool) -> Iterator[_Run]:
    parents: list[tuple[Token | None, str]] = [(None, "")]  # Each with what begins all its lines but the first.
    for at, token in enumerate(tokens):
        parent, indent = parents[-1]
        if parent and parent.type == "table_open" and token.level > parent.level:
            continue
        if token.nesting < 0:
            parents.pop()
            continue
        if at and tokens[at - 1] is not parent:
            is_tight = parent and parent.type in (*_LISTS, "list_item_open")
            yield _Run(f"\n{indent}" if is_tight else f"\n{indent.rstrip()}\n{indent}")
        if token.type == "inline":
            is_heading = parent and parent.type == "heading_open"
            yield from _inline(token.children or [], _Run("", ("bold",) if is_heading else ()), indent, links)
        elif run := _start_of_block(token, lines):
            yield run
        if token.nesting > 0:
            parents.append((token, indent + {"blockquote_open": "> ", "list_item_open": "  "}.get(token.type, "")))


def _start_of_block(token: Token, lines: list[str]) -> _Run | None:
    match token.type:
        case "fence" | "code_block":
            return _Run(token.content.removesuffix("\n"), ("pre",), "".join(token.info.split()[:1]))
        case "table_open":  # No service has tables, and a fixed width keeps their columns apart.
            first, end = token.map or (0, 0)
            return _Run("\n".join(lines[first:end]), ("pre",))
        case "hr":
            return _Run("———")
        case "blockquote_open":
            return _Run("> ")
        case "list_item_open":
            return _Run(f"{token.info}. " if token.info else "• ")
    return None


def _inline(tokens: list[Token], outer: _Run, indent: str, links: bool) -> Iterator[_Run]:
    opened = [(outer, "")]  # Each style, and the text that follows its end.
    for at, token in enumerate(tokens):
        style = opened[-1][0]
        if token.type in ("softbreak", "hardbreak"):
            yield _Run(f"\n{indent}")
        elif token.type == "code_inline" and "link" not in style.styles:
            yield _Run(token.content, ("code",))
        elif token.type == "link_open":
            label = tokens[at + 1]
            opened.append(_link(token, None if label.type == "link_close" else label.content, style, links))
        elif token.type == "image":
            style, after = _link(token, token.content or None, style, links)
            yield from _inline(token.children or [], style, indent, links)
            yield from [_Run(after)] if after else ()
        elif token.nesting > 0:
            opened.append((_with_style(style, _STYLES[token.tag]), ""))
        elif token.nesting < 0:
            if after := opened.pop()[1]:
                yield _Run(after)
        elif token.content:
            yield _Run(token.content, style.styles, style.detail)


def _link(token: Token, label: str | None, outer: _Run, links: bool) -> tuple[_Run, str]:
    """The style of a link's text, and what follows it. `label` is how that text begins, if there is one."""
    address = str(token.attrs.get("href") or token.attrs.get("src") or "")
    if not address or token.markup == "autolink" or label == address:
        return outer, ""
    if links and label is not None and _WEB_ADDRESS.match(address):
        return _with_style(outer, "link")._replace(detail=address), ""
    return outer, f" ({address})"


def _with_style(run: _Run, style: str) -> _Run:
    return run if style in run.styles else _Run("", (*run.styles, style), run.detail)
