"""The messages of a transcript's active branch as they are stored, for people and other programs to read."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from clawtrio.errors import InvalidRequest, TranscriptError
from clawtrio.transcript import lenient_json
from clawtrio.transcript.decoding import stored_message
from clawtrio.transcript.scanner import (
    BLANK,
    COMPACTION,
    DAMAGED,
    DEEP,
    ENTRY_KINDS,
    HEADER,
    IRREGULAR,
    MESSAGE,
    Line,
    lines_from,
)
from clawtrio.transcript.source import Source, open_source
from clawtrio.transcript.tree import Tree

PAGE_BYTES = 8 * 2**20


class HistoryRow(Struct, frozen=True):
    entry_id: str
    message: dict[str, Any]
    """As stored, in pi's shape. A compaction appears in its place, with the role `compactionSummary`."""


class HistoryPage(Struct, frozen=True):
    rows: list[HistoryRow]
    """The oldest first."""
    before: str | None
    """An opaque cursor that gives the page before this one, at no greater cost. None at the start."""


def read_history(source: Source, limit: int, before: str | None = None) -> HistoryPage:
    """The last `limit` messages of the active branch, or those before an earlier page. Fewer if they are huge."""
    if limit < 1:
        raise InvalidRequest("A page of history has at least one message.")
    tree = Tree(source)
    rows: list[HistoryRow] = []
    oldest, size = None, 0
    for line in _earlier(tree, before):
        if line.id is None or (message := stored_message(line)) is None:
            continue
        size += len(line.raw)
        if len(rows) == limit or (rows and size > PAGE_BYTES):
            return HistoryPage(rows[::-1], oldest)
        rows.append(HistoryRow(line.id, message))
        oldest = f"{line.end}:{line.id}"
    return HistoryPage(rows[::-1], None)


def _earlier(tree: Tree, before: str | None) -> Iterator[Line]:
    """The path, for as long as it goes back in the file. So paging ends, though no page remembers the others."""
    if before is None:
        line, offset = tree.tip(), tree.size
    else:
        shown = _line_at_cursor(tree, before)
        line, offset = tree.parent(shown), shown.start
    while line and line.start < offset:
        yield line
        offset, line = line.start, tree.parent(line)


def _line_at_cursor(tree: Tree, cursor: str) -> Line:
    offset, _, entry_id = cursor.partition(":")
    if offset.isdecimal() and len(offset) < 20 and 0 < int(offset) <= tree.size:
        line = tree.line_before(int(offset))
        if line.id == entry_id and line.kind in ENTRY_KINDS:
            return line
    raise InvalidRequest("That page of history is not in this transcript. Begin again from the latest page.")


def context_json(path: str | os.PathLike[str]) -> bytes:
    """`{"messages": [...]}`: the context at the leaf of a file, in pi's shape, with every stored field."""
    with open_source(path) as source:
        tree = Tree(source)
        lines, compaction = tree.live(tree.tip())
        if not lines and not _is_transcript(source):
            raise TranscriptError(f"{path} is not a transcript: no line of it is a session header or an entry.")
    shown = [line for line in lines if line.kind != COMPACTION]
    messages = map(_message_json, [compaction, *shown] if compaction else shown)
    return b'{"messages":[%b]}' % b",".join(filter(None, messages))


def _is_transcript(source: Source) -> bool:
    """An empty file is one, and so is one whose first write was torn."""
    is_empty = True
    for line in lines_from(source):
        if (
            line.kind == HEADER
            or line.kind in ENTRY_KINDS
            or (line.kind == DAMAGED and bytes(line.raw[:7]) == b'{"type"')
        ):
            return True
        is_empty = is_empty and line.kind == BLANK
    return is_empty


def _message_json(line: Line) -> bytes:
    if line.kind == MESSAGE and not line.flags & (IRREGULAR | DEEP):
        stored = bytes(line.raw[line.message_start : line.message_end])
        return stored if stored.isascii() else stored.decode("utf-8", "replace").encode()
    message = stored_message(line)
    return b"" if message is None else lenient_json.encode(message)
