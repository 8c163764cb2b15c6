"""The README and the pages under docs/, as blocks of code, lines of prose and spans of inline code."""

import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PATHS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


class Piece(NamedTuple):
    path: Path
    line: int
    kind: str
    """A block's language, or `span`, `link` or `heading`."""
    text: str
    heading: str = ""
    around: str = ""
    """The paragraph or the table's row."""
    columns: tuple = ()
    """The table's headings, if this is in its first column."""

    def __str__(self):
        return f"{self.path.name}:{self.line}"


def read_page(path):
    source = path.read_text()
    tokens, lines = MarkdownIt("commonmark").enable("table").parse(source), source.split("\n")
    heading, columns = "", ()
    for at, token in enumerate(tokens):
        if token.type == "fence":
            yield Piece(path, token.map[0] + 2, token.info.strip(), token.content, heading)
        elif token.type == "thead_open":
            columns = tuple(cell.strip() for cell in lines[token.map[0]].strip("| ").split("|"))
        elif token.type == "inline":
            line, around = token.map[0] + 1, "\n".join(lines[slice(*token.map)])
            if tokens[at - 1].type == "heading_open":
                heading = "".join(child.content for child in token.children)
                yield Piece(path, line, "heading", heading)
            is_first_cell = (tokens[at - 2].type, tokens[at - 1].type) == ("tr_open", "td_open")
            for child in token.children:
                if child.type == "code_inline":
                    yield Piece(path, line, "span", child.content, heading, around, columns if is_first_cell else ())
                elif child.type in ("link_open", "image"):
                    yield Piece(path, line, "link", child.attrs.get("href") or child.attrs["src"])


PIECES = [piece for path in PATHS for piece in read_page(path)]


def pieces(*kinds, path=None):
    return [piece for piece in PIECES if piece.kind in kinds and path in (None, piece.path)]


def pages_with(*kinds):
    return [path for path in PATHS if pieces(*kinds, path=path)]


def anchors(path):
    """As GitHub makes them."""
    headings = [piece.text for piece in read_page(path) if piece.kind == "heading"]
    slugs = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {slug + (f"-{count}" if (count := slugs[:at].count(slug)) else "") for at, slug in enumerate(slugs)}
