"""Markdown in the formats of chat services: text with styled spans, text with marks, and HTML."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Final, NamedTuple

from clawtrio.channels.api import Part, Span
from clawtrio.channels.splitting import units

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.tree import SyntaxTreeNode

_STYLES: Final = {"strong": "bold", "em": "italic", "s": "strike"}
# Other schemes, such as Telegram's `tg:` and Slack's `!channel`, can mention people.
_SCHEMES: Final = ("http://", "https://", "mailto:")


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
    """HTML in the Markdown stays text, and an image becomes a link."""
    return str(_parser().disable("image").render(markdown)).strip()


def _parser() -> MarkdownIt:
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["strikethrough", "table"])
    return parser.disable("reference")  # Its definition may be in another message.


def _flatten(markdown: str, links: bool) -> list[_Run]:
    from markdown_it.tree import SyntaxTreeNode

    writer = _Writer(markdown.replace("\r\n", "\n").replace("\r", "\n").split("\n"), links)
    writer.blocks(SyntaxTreeNode(_parser().parse(markdown)), "")
    alike = groupby(writer.runs, key=lambda run: run[1:])
    return [_Run("".join(run.text for run in runs), *style) for style, runs in alike]


class _Writer:
    def __init__(self, lines: list[str], links: bool) -> None:
        self.runs: list[_Run] = []
        self._lines, self._links = lines, links

    def blocks(self, parent: SyntaxTreeNode, indent: str) -> None:
        """`indent` begins every line but the first."""
        is_tight = parent.type in ("bullet_list", "ordered_list", "list_item")
        for at, node in enumerate(parent.children):
            if at:
                self.runs.append(_Run(f"\n{indent}" if is_tight else f"\n{indent.rstrip()}\n{indent}"))
            self._block(node, indent)

    def _block(self, node: SyntaxTreeNode, indent: str) -> None:
        match node.type:
            case "paragraph" | "heading":
                self._inline(node, _Run("", ("bold",) if node.type == "heading" else ()), indent)
            case "fence" | "code_block":
                self.runs.append(_Run(node.content.removesuffix("\n"), ("pre",), "".join(node.info.split()[:1])))
            case "table":  # No service has tables, and a fixed width keeps their columns apart.
                first, end = node.map or (0, 0)
                self.runs.append(_Run("\n".join(self._lines[first:end]), ("pre",)))
            case "hr":
                self.runs.append(_Run("———"))
            case "blockquote":
                self.runs.append(_Run("> "))
                self.blocks(node, f"{indent}> ")
            case "list_item":
                self.runs.append(_Run(f"{node.info}. " if node.info else "• "))
                self.blocks(node, f"{indent}  ")
            case _:
                self.blocks(node, indent)

    def _inline(self, parent: SyntaxTreeNode, outer: _Run, indent: str) -> None:
        for node in parent.children:
            if node.type in ("softbreak", "hardbreak"):
                self.runs.append(_Run(f"\n{indent}"))
            elif node.type == "code_inline" and "link" not in outer.styles:
                self.runs.append(_Run(node.content, ("code",)))
            elif node.type in ("link", "image"):
                self._link(node, outer, indent)
            elif node.type == "inline" or node.type in _STYLES:
                added = (_STYLES[node.type],) if node.type in _STYLES else ()
                self._inline(node, outer._replace(styles=tuple(dict.fromkeys(outer.styles + added))), indent)
            elif node.content:
                self.runs.append(outer._replace(text=node.content))

    def _link(self, node: SyntaxTreeNode, outer: _Run, indent: str) -> None:
        address = str(node.attrs.get("href") or node.attrs.get("src") or "")
        is_bare = node.markup == "autolink" or [child.content for child in node.children] == [address]
        if self._links and node.children and not is_bare and address.startswith(_SCHEMES):
            self._inline(node, _Run("", tuple(dict.fromkeys((*outer.styles, "link"))), address), indent)
            return
        self._inline(node, outer, indent)
        if address and not is_bare:
            self.runs.append(_Run(f" ({address})"))
