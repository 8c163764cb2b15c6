"""From 2026.9's events to version 3 transcripts.

A reader of version 3 knows neither a `reset` entry nor `excludeFromContext`, and would show the model what they hide.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Final

from clawtrio.storage.local import disk
from clawtrio.transcript import lenient_json
from clawtrio.transcript.file import VERSION
from clawtrio.transcript.scanner import HEADER, MESSAGE, Line, index_lines, lines_from
from clawtrio.transcript.source import Source, open_source, read_pieces
from clawtrio.transcript.tree import Tree

RESET: Final = "openclaw.reset"
EXCLUDED: Final = "openclaw.excluded-message"
_PLACE: Final = ("id", "parentId", "timestamp", "appendMode")
_KEPT_ROLES: Final = ("user", "assistant", "toolResult")


def write_transcript(path: Path, events: Iterable[bytes]) -> None:
    write_file(path, (_converted(event.strip()) + b"\n" for event in events if event.strip()))


def write_file(path: Path, pieces: Iterable[bytes]) -> None:
    disk.put_in_place(disk.write_draft(path, pieces), path)


def split_at_reset(path: Path, archive: Path) -> bool:
    """Move what lies before the active branch's last reset to `archive`. False if there is no reset."""
    with open_source(path) as source:
        tree = Tree(source)
        ancestors = tree.path(tree.tip())
        reset = next(filter(_is_reset, ancestors), None)
        if reset is None:
            return False
        kept = _kept(reset, ancestors)
        write_file(archive, read_pieces(source, 0, reset.start))
        write_file(path, _after(source, reset, kept))
    return True


def _converted(event: bytes) -> bytes:
    event = event.replace(b"\n", b" ")  # JSON has newlines only between its tokens.
    if not any(mark in event for mark in (b'"session"', b'"reset"', b'"excludeFromContext"')):
        return event
    fields = index_lines(event)[0].fields()
    kind, message = fields.get("type"), fields.get("message")
    if kind == "session" and isinstance(version := fields.get("version"), int) and version > VERSION:
        return lenient_json.encode(fields | {"version": VERSION})
    if kind == "reset":
        return _custom(fields, RESET, {name: fields[name] for name in fields.keys() - {"type", *_PLACE}})
    if kind == "message" and isinstance(message, dict) and message.get("excludeFromContext") is True:
        return event if message.get("role") == "bashExecution" else _custom(fields, EXCLUDED, message)
    return event


def _custom(fields: dict[str, Any], custom_type: str, data: object) -> bytes:
    place = {name: fields[name] for name in _PLACE if name in fields}
    return lenient_json.encode({"type": "custom", **place, "customType": custom_type, "data": data})


def _is_reset(line: Line) -> bool:
    return line.kind != MESSAGE and line.fields().get("customType") == RESET


def _kept(reset: Line, ancestors: Iterator[Line]) -> list[dict[str, Any]]:
    """The messages that a reset carries over, the oldest first."""
    first_id, kept = reset.fields()["data"].get("firstKeptEntryId"), []
    for line in ancestors if first_id else ():
        if line.kind == MESSAGE and (fields := line.fields())["message"].get("role") in _KEPT_ROLES:
            kept.append(fields)
        if line.id == first_id:
            return kept[::-1]
    return []


def _after(source: Source, reset: Line, kept: list[dict[str, Any]]) -> Iterator[bytes]:
    if (header := next(lines_from(source))).kind == HEADER:
        yield bytes(header.raw)
    parent_id = None
    for fields in (*(each | {"forkCopy": True} for each in kept), reset.fields()):  # Usage passes over a copy.
        fields.pop("appendMode", None)
        yield lenient_json.encode(fields | {"parentId": parent_id}) + b"\n"
        parent_id = fields["id"]
    yield from read_pieces(source, reset.end, source.size)
