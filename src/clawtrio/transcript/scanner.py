"""The C scanner, as Python sees it: the lines of a source, read a window at a time from either end."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

from msgspec import Struct

from clawtrio._native import ffi, lib
from clawtrio.transcript import lenient_json
from clawtrio.transcript.source import Source, read_pieces


class Isa(IntEnum):
    """The instruction sets that the scanner has code for, the slowest first."""

    PORTABLE = lib.CT_PORTABLE
    SSE2 = lib.CT_SSE2
    AVX2 = lib.CT_AVX2
    NEON = lib.CT_NEON


AVAILABLE_ISAS = tuple(isa for isa in Isa if lib.ct_has_isa(isa))
BEST_ISA = AVAILABLE_ISAS[-1]

BLANK, DAMAGED, UNKNOWN, HEADER, LEAF = lib.CT_BLANK, lib.CT_DAMAGED, lib.CT_UNKNOWN, lib.CT_HEADER, lib.CT_LEAF
MESSAGE, CUSTOM_MESSAGE = lib.CT_MESSAGE, lib.CT_CUSTOM_MESSAGE
BRANCH_SUMMARY, COMPACTION = lib.CT_BRANCH_SUMMARY, lib.CT_COMPACTION
ENTRY_KINDS = frozenset({lib.CT_SETTING, MESSAGE, CUSTOM_MESSAGE, BRANCH_SUMMARY, COMPACTION})

HAS_PARENT, SIDE, ESCAPED_ID = lib.CT_HAS_PARENT, lib.CT_SIDE, lib.CT_ESCAPED_ID
IRREGULAR, DEEP = lib.CT_IRREGULAR, lib.CT_DEEP

FIRST_WINDOW_BYTES = 16 * 1024
WINDOW_BYTES = 256 * 1024
MAX_LINE_BYTES = 128 * 2**20
"""With the newline. A longer line is never in memory, and is passed over as a damaged one is."""
_RECORDS_A_CALL = 512
_LINE_RECORD = struct.Struct("8Q2I")  # ct_line
_USAGE_RECORD = struct.Struct("6Qd5Qd")  # ct_usage


class Line(Struct, gc=False):
    start: int
    end: int
    """Offsets in the source. The newline is included, if there is one."""
    kind: int
    flags: int
    id: str | None
    """An entry that is stored without one has `implied_id(start)`."""
    parent_id: str | None
    raw: memoryview
    """Always ends in a newline. It keeps its whole window in memory. Of a line that is too long, only the start."""
    message_start: int
    message_end: int
    """Where in `raw` the object under `message` is. They are equal if there is none."""

    @property
    def is_too_long(self) -> bool:
        return self.end - self.start > MAX_LINE_BYTES

    def fields(self) -> dict[str, Any]:
        """Everything that is stored in a line. A blank or damaged one has nothing."""
        if self.kind in (BLANK, DAMAGED):
            return {}
        value = lenient_json.decode(self.raw, is_deep=bool(self.flags & DEEP))
        return value if isinstance(value, dict) else {}


def implied_id(offset: int) -> str:
    """The id of a version 1 entry. It is the same at every reading, and an upgrade stores it."""
    return f"v1-{offset:x}"


def index_lines(data: bytes, offset: int = 0, isa: Isa = BEST_ISA) -> list[Line]:
    """Describe the lines of `data`, which begins a line at `offset` of its source."""
    is_unfinished = bool(data) and not data.endswith(b"\n")
    if is_unfinished:
        data += b"\n"
    view, buffer, records = memoryview(data), ffi.from_buffer("uint8_t[]", data), ffi.new("ct_line[]", _RECORDS_A_CALL)
    lines: list[Line] = []
    done = 0
    while done < len(data):
        count = lib.ct_index_lines(isa, buffer + done, len(data) - done, records, _RECORDS_A_CALL)
        rest, base = view[done:], offset + done
        for record in _LINE_RECORD.iter_unpack(ffi.buffer(records, count * _LINE_RECORD.size)):
            start, end, id_start, id_end, parent_start, parent_end, message_start, message_end, kind, flags = record
            entry_id = parent_id = None
            if id_start < id_end:
                entry_id = _id_text(data[done + id_start : done + id_end], flags)
            elif kind in ENTRY_KINDS:
                entry_id = implied_id(base + start)
            if parent_start < parent_end:
                parent_id = _id_text(data[done + parent_start : done + parent_end], flags)
            raw = rest[start:end]
            if message_end:
                message_start, message_end = message_start - start, message_end - start
            lines.append(
                Line(base + start, base + end, kind, flags, entry_id, parent_id, raw, message_start, message_end)
            )
        done = lines[-1].end - offset
    if is_unfinished:
        lines[-1].end -= 1
    return lines


def _id_text(written: bytes, flags: int) -> str:
    return str(lenient_json.decode(b'"%b"' % written)) if flags & ESCAPED_ID else written.decode("utf-8", "replace")


def lines_before(source: Source, end: int, window_bytes: int, isa: Isa = BEST_ISA) -> list[Line]:
    """The whole lines in about `window_bytes` before `end`, in order: at least one, unless `end` is 0."""
    if end <= window_bytes:
        return index_lines(source.read(0, end), 0, isa)
    data = source.read(end - window_bytes, window_bytes)
    if first := data.find(b"\n", 0, -1) + 1:
        return index_lines(data[first:], end - window_bytes + first, isa)
    return [_long_line(source, _start_of_line(source, end - window_bytes), end, isa)]


def lines_from(source: Source, offset: int = 0, isa: Isa = BEST_ISA) -> Iterator[Line]:
    """Every line from `offset` on, the unfinished last one too."""
    size, window_bytes = source.size, FIRST_WINDOW_BYTES
    while offset < size:
        data = source.read(offset, min(window_bytes, size - offset))
        if whole := len(data) if offset + len(data) == size else data.rfind(b"\n") + 1:
            lines = index_lines(data[:whole], offset, isa)
        else:
            lines = [_long_line(source, offset, _end_of_line(source, offset + len(data)), isa)]
        yield from lines
        offset, window_bytes = lines[-1].end, min(window_bytes * 4, WINDOW_BYTES)


def _start_of_line(source: Source, inside: int) -> int:
    for end in range(inside, 0, -WINDOW_BYTES):
        start = max(end - WINDOW_BYTES, 0)
        if after := source.read(start, end - start).rfind(b"\n") + 1:
            return start + after
    return 0


def _end_of_line(source: Source, inside: int) -> int:
    for piece in read_pieces(source, inside, source.size):
        if after := piece.find(b"\n") + 1:
            return inside + after
        inside += len(piece)
    return inside


def _long_line(source: Source, start: int, end: int, isa: Isa) -> Line:
    if end - start <= MAX_LINE_BYTES:
        return index_lines(source.read(start, end - start), start, isa)[0]
    [line] = index_lines(source.read(start, FIRST_WINDOW_BYTES), start, isa)  # For its id and its parent's.
    line.end, line.kind = end, DAMAGED
    return line


class UsageRecord(Struct, gc=False):
    """Some calls to one model within a quarter of an hour. The texts are JSON strings as written, or empty."""

    provider: bytes
    model: bytes
    iso_time: bytes
    epoch_ms: float
    calls: int
    input: int
    output: int
    cache_read: int
    cache_write: int
    cost: float


def total_usage(data: bytearray, length: int, isa: Isa = BEST_ISA) -> Iterator[UsageRecord]:
    """Add up the usage in the finished lines of `data[:length]`."""
    records, consumed = ffi.new("ct_usage[]", 256), ffi.new("size_t *")
    done, count = 0, len(records)
    with ffi.from_buffer("uint8_t[]", data) as buffer:
        text = ffi.buffer(buffer)  # Its slices are `bytes`.
        while count == len(records):
            count = lib.ct_total_usage(isa, buffer + done, length - done, records, len(records), consumed)
            for record in _USAGE_RECORD.iter_unpack(ffi.buffer(records, count * _USAGE_RECORD.size)):
                provider = text[done + record[0] : done + record[1]]
                model = text[done + record[2] : done + record[3]]
                iso_time = text[done + record[4] : done + record[5]]
                yield UsageRecord(provider, model, iso_time, *record[6:])
            done += consumed[0]
