"""The bytes that go into a transcript. Storage decides where they go, and makes them durable."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any

from clawtrio.transcript import lenient_json
from clawtrio.transcript.decoding import coerce, stored_message
from clawtrio.transcript.entries import Entry, Header
from clawtrio.transcript.scanner import (
    BLANK,
    COMPACTION,
    DAMAGED,
    ENTRY_KINDS,
    HEADER,
    IRREGULAR,
    MESSAGE,
    SIDE,
    UNKNOWN,
    WINDOW_BYTES,
    Line,
    implied_id,
    lines_from,
)
from clawtrio.transcript.source import Source, read_pieces
from clawtrio.transcript.tree import Tree

VERSION = 3


def new_entry_id() -> str:
    """96 random bits. pi's 32 would repeat within about 80,000 entries, and checking would take the whole file."""
    return os.urandom(12).hex()


def encode_entries(entries: Iterable[Entry | Header]) -> bytes:
    return b"".join(map(_encode_line, entries))


def read_header(source: Source) -> Header | None:
    """None if the first line that is not blank is not a valid header."""
    line = _header_line(source)
    if line is None:
        return None
    header = coerce(line.fields(), Header)
    return header if header.version > 0 else coerce({**line.fields(), "version": 1}, Header)


def ends_cleanly(source: Source) -> bool:
    """If not, a newline must be written before the next entry."""
    return source.size == 0 or source.read(source.size - 1, 1) == b"\n"


def move_marker(source: Source, parent_id: str | None, now_iso: str) -> bytes:
    """The line to write before an entry that goes below an earlier one, which is nearly always nothing.

    Readers take an entry below OpenClaw's cursor for a child of the leaf. Where the two differ, which is after an abort
    or a side entry, continuing from the cursor itself needs a marker that makes it the leaf.
    """
    tree = Tree(source)
    leaf = tree.tip()
    if parent_id != tree.cursor_before(tree.size) or parent_id == (leaf and leaf.id):
        return b""
    marker = {"type": "leaf", "id": new_entry_id(), "parentId": parent_id, "timestamp": now_iso, "targetId": parent_id}
    return _encode_line(marker)


def upgrade(source: Source, session_id: str, cwd: str, now_iso: str) -> Iterator[bytes] | None:
    """The version 3 form of an older file, or of one with a bad header, in pieces. None if it is empty or needs none.

    Entries keep the ids that they were read with, so a `Branch` from before the upgrade stays right.
    """
    header = read_header(source)
    if source.size == 0 or (header and header.version >= VERSION):
        return None
    return _upgraded(
        source, {"type": "session", "version": VERSION, "id": session_id, "timestamp": now_iso, "cwd": cwd}
    )


def copy_branch(source: Source, at: str | None = None) -> bytes:
    """The lines that give an empty transcript, after its header, the context that this one has at an entry.

    They are marked as copies, which usage totals pass over. Raises `InvalidRequest` if there is no entry `at`.
    """
    tree = Tree(source)
    lines, compaction = tree.live(tree.tip(at))
    lines = [line for line in lines if line.kind != DAMAGED]
    copies, parent_id = [], None
    for line in lines:
        fields = _current_fields(line) | {"parentId": parent_id, "forkCopy": True}
        fields.pop("appendMode", None)
        if line is compaction:
            fields["firstKeptEntryId"] = lines[0].id
        copies.append(_encode_line(fields))
        parent_id = line.id
    return b"".join(copies)


def copy_line(source: Source, line: Line) -> Iterator[bytes]:
    """All of a line, however long, with a newline at its end."""
    if line.is_too_long:
        yield from read_pieces(source, line.start, line.end - 1)
        yield source.read(line.end - 1, 1).rstrip(b"\n") + b"\n"
    else:
        yield bytes(line.raw)


def _encode_line(value: Any) -> bytes:
    return lenient_json.encode(value) + b"\n"


def _header_line(source: Source) -> Line | None:
    line = next((line for line in lines_from(source) if line.kind != BLANK), None)
    return line if line and line.kind == HEADER and line.id else None


def _upgraded(source: Source, new_header: dict[str, Any]) -> Iterator[bytes]:
    header = _header_line(source)
    piece = bytearray(_encode_line(new_header | (header.fields() if header else {}) | {"version": VERSION}))
    tree, leaf_id = Tree(source), None
    for line in lines_from(source, header.end if header else 0):
        if line.is_too_long:
            yield bytes(piece)
            piece.clear()
            yield from copy_line(source, line)
        elif line.kind != BLANK:
            piece += _upgraded_line(tree, line, leaf_id)
        if line.kind in ENTRY_KINDS and not line.flags & SIDE:
            leaf_id = line.id
        if len(piece) >= WINDOW_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _upgraded_line(tree: Tree, line: Line, leaf_id: str | None) -> bytes | memoryview:
    lacks_id = line.id in (None, implied_id(line.start))
    may_change = lacks_id or line.kind == COMPACTION or line.flags & IRREGULAR
    if not may_change or not (line.kind in ENTRY_KINDS or (line.kind == UNKNOWN and line.fields())):
        return line.raw
    fields = _current_fields(line)
    if lacks_id:
        fields.setdefault("parentId", leaf_id)
    if line.kind == COMPACTION:
        fields["firstKeptEntryId"] = tree.first_kept_id(line) or line.id
    return _encode_line(fields)


def _current_fields(line: Line) -> dict[str, Any]:
    """An entry's fields with its id, and without the names that older versions had."""
    fields = line.fields() | {"id": line.id or implied_id(line.start)}
    if line.kind == COMPACTION:
        fields.pop("firstKeptEntryIndex", None)
    if line.kind == MESSAGE and (message := stored_message(line)):
        fields["message"] = message
    return fields
