"""The words of a transcript: all of them for a search index, and those at its forks for a tree view."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec import Struct

from clawtrio.messages import BashExecution, BranchSummary, CompactionSummary, Message, text_of
from clawtrio.transcript.decoding import typed_message
from clawtrio.transcript.scanner import ENTRY_KINDS, MESSAGE, Line, lines_from
from clawtrio.transcript.source import Source
from clawtrio.transcript.tree import Tree

PREVIEW_CHARACTERS = 80
RECENT_BYTES = 16 * 2**20


class TextRow(Struct, frozen=True):
    offset: int
    """Just past its line: where to go on from."""
    entry_id: str
    role: str
    text: str
    """Empty for a message that has only thinking, images or tool calls."""
    timestamp: int


class Offshoot(Struct, frozen=True):
    """One of the ways on from a branch point."""

    first_id: str
    tip_id: str
    """The entry to continue from: the leaf if this is the active branch, else its newest entry."""
    preview: str
    """Of its first message."""
    messages: int
    """On the way to the tip."""
    active: bool


class BranchPoint(Struct, frozen=True):
    entry_id: str | None
    """None where the transcript has several roots."""
    preview: str
    branches: list[Offshoot]
    """The oldest first."""


def read_texts(source: Source, offset: int = 0) -> Iterator[TextRow]:
    """The messages of every branch, in the order of the file, from the line that begins at `offset`."""
    for line in lines_from(source, offset):
        is_finished = line.end - line.start == len(line.raw)
        if is_finished and line.id and (stored := typed_message(line)):
            message = stored.message
            yield TextRow(line.end, line.id, str(message.__struct_config__.tag), words_of(message), message.timestamp)


class _Way(Struct):
    """The way from an entry to the tip that matters most below it."""

    first: Line
    first_message: Line | None
    tip: Line
    messages: int
    active: bool


def read_tree(source: Source, limit: int) -> list[BranchPoint]:
    """The latest `limit` entries that have several children in the last `RECENT_BYTES`, the newest first."""
    tree = Tree(source)
    leaf = tree.tip()
    points: list[BranchPoint] = []
    below: dict[int, tuple[Line | None, list[_Way]]] = {}  # By the offset of a parent that the scan has yet to reach.
    for line in tree.backwards(tree.size):
        if len(points) >= limit or line.end < tree.size - RECENT_BYTES:
            break
        if line.kind not in ENTRY_KINDS and line.start not in below:
            continue
        _, ways = below.pop(line.start, (line, []))
        if len(ways) > 1:
            points.append(_branch_point(line, ways))
        parent = tree.parent(line)
        way = _way_from(line, ways, is_leaf=leaf is not None and line.start == leaf.start)
        below.setdefault(parent.start if parent else -1, (parent, []))[1].append(way)
    points += (_branch_point(*below[offset]) for offset in sorted(below, reverse=True) if len(below[offset][1]) > 1)
    return points[: max(limit, 0)]


def _way_from(line: Line, ways: list[_Way], *, is_leaf: bool) -> _Way:
    if is_leaf or not ways:
        rest = _Way(line, None, line, 0, is_leaf)
    else:
        rest = max(ways, key=lambda way: (way.active, way.tip.start))
    is_message = line.kind == MESSAGE
    first = line if line.kind in ENTRY_KINDS else rest.first
    return _Way(first, line if is_message else rest.first_message, rest.tip, rest.messages + is_message, rest.active)


def _branch_point(line: Line | None, ways: list[_Way]) -> BranchPoint:
    branches = [
        Offshoot(way.first.id or "", way.tip.id or "", _preview(way.first_message), way.messages, way.active)
        for way in reversed(ways)
    ]
    return BranchPoint(line.id if line else None, _preview(line), branches)


def _preview(line: Line | None) -> str:
    stored = line and typed_message(line)
    text = words_of(stored.message) if stored else ""
    words = " ".join(text.lstrip()[: PREVIEW_CHARACTERS * 4].split())
    return words if len(words) <= PREVIEW_CHARACTERS else words[: PREVIEW_CHARACTERS - 1] + "…"


def words_of(message: Message) -> str:
    if isinstance(message, CompactionSummary | BranchSummary):
        return message.summary
    if isinstance(message, BashExecution):
        return f"{message.command}\n{message.output}"
    return text_of(message.content)
