"""A transcript's tree, walked from the end of the file towards its root.

The format is defined forwards: a reader keeps a `leaf` and a `cursor`, and each line moves them. Both depend only on
the nearest earlier line that set them, so they can be found from any place by looking back.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from clawtrio.errors import InvalidRequest
from clawtrio.transcript.scanner import (
    BEST_ISA,
    BLANK,
    COMPACTION,
    DAMAGED,
    ENTRY_KINDS,
    FIRST_WINDOW_BYTES,
    HAS_PARENT,
    HEADER,
    LEAF,
    SIDE,
    UNKNOWN,
    WINDOW_BYTES,
    Isa,
    Line,
    lines_before,
    lines_from,
)
from clawtrio.transcript.source import Source

_CACHED_BYTES = 8 * 2**20
_CACHED_LINES = 20_000


class Tree:
    """Finds entries in a source, reading no further back than it must, in bounded memory.

    A damaged line can be a node: it stands in the place of the entry that it once was, and has nothing to say.
    """

    def __init__(self, source: Source, isa: Isa = BEST_ISA) -> None:
        self.size = source.size
        self._source, self._isa = source, isa
        self._window_bytes = FIRST_WINDOW_BYTES
        self._line_ending_at: dict[int, Line] = {}
        self._cached_bytes = 0
        self._version_1_ids: list[str | None] = [None]  # The header comes first.
        self._unnumbered = (line for line in lines_from(source, 0, isa) if line.kind not in (BLANK, DAMAGED, HEADER))

    def line_before(self, offset: int) -> Line:
        """The line that ends at `offset`, which is above 0."""
        if line := self._line_ending_at.get(offset):
            return line
        if self._cached_bytes > _CACHED_BYTES or len(self._line_ending_at) > _CACHED_LINES:
            self._line_ending_at, self._cached_bytes = {}, 0
        lines = lines_before(self._source, offset, self._window_bytes, self._isa)
        self._window_bytes = min(self._window_bytes * 4, WINDOW_BYTES)
        self._line_ending_at.update({line.end: line for line in lines})
        self._cached_bytes += lines[-1].start - lines[0].start + len(lines[-1].raw)
        return lines[-1]

    def backwards(self, offset: int) -> Iterator[Line]:
        while offset:
            line = self.line_before(offset)
            yield line
            offset = line.start

    def tip(self, at: str | None = None) -> Line | None:
        """The leaf, or the entry that `at` stands for."""
        if at is None:
            return self._entry_for(self._leaf_before(self.size))
        line = self._find(at, self.size)
        if line is None or line.kind == DAMAGED:
            raise InvalidRequest(f"The transcript has no entry {at!r}.")
        return self._entry_for(line)

    def path(self, line: Line | None) -> Iterator[Line]:
        """An entry and its ancestors, the newest first."""
        # A cycle has a step that goes forwards in the file, so nothing is remembered until there is one.
        first, steps = line, 0
        seen: set[int] | None = None
        while line and not (seen and line.start in seen):
            yield line
            steps += 1
            parent = self.parent(line)
            if seen:
                seen.add(line.start)
            elif parent and parent.start >= line.start:
                seen = {earlier.start for earlier in islice(self.path(first), steps)}
            line = parent

    def parent(self, line: Line) -> Line | None:
        if line.start:
            previous = self.line_before(line.start)
            follows_on = line.parent_id == previous.id or not line.flags & HAS_PARENT
            if follows_on and previous.kind in ENTRY_KINDS and not previous.flags & SIDE:
                return previous
        return self._entry_for(self._link(line))

    def live(self, tip: Line | None) -> tuple[list[Line], Line | None]:
        """The part of a path that is in the context, the oldest first, and the last compaction, which is among it."""
        lines: list[Line] = []
        path = self.path(tip)
        for line in path:
            lines.append(line)
            if line.kind == COMPACTION:
                return (lines + self._kept_by(line, path))[::-1], line
        return lines[::-1], None

    def cursor_before(self, offset: int) -> str | None:
        """The id that OpenClaw would append below. It takes an entry with this parent for a child of the leaf."""
        for line in self.backwards(offset):
            if line.kind in ENTRY_KINDS or (line.kind == UNKNOWN and line.id and line.flags & HAS_PARENT):
                return line.id
            if line.kind == LEAF and (move := self._move(line)):
                return move[1]
        return None

    def first_kept_id(self, compaction: Line) -> str | None:
        fields = compaction.fields()
        entry_id, index = fields.get("firstKeptEntryId"), fields.get("firstKeptEntryIndex")
        if isinstance(entry_id, str):
            return entry_id
        return self._id_at_index(index) if isinstance(index, int) and index > 0 else None

    def _id_at_index(self, index: int) -> str | None:
        """Version 1 names an entry by its place among the lines that parse. An unknown one gives way to the next."""
        ids = self._version_1_ids
        while index >= len(ids) or ids[index] is None:
            if index < len(ids):
                index += 1
            elif line := next(self._unnumbered, None):
                ids.append(line.id if line.kind in ENTRY_KINDS else None)
            else:
                return None
        return ids[index]

    def _kept_by(self, compaction: Line, ancestors: Iterator[Line]) -> list[Line]:
        first_id = self.first_kept_id(compaction)
        named = self._named(first_id, compaction) if first_id != compaction.id else None
        first = self._entry_for(named)
        if named and not first:  # A marker or an unknown entry that stands for the root.
            return list(ancestors)
        if first:
            # Count before collecting, or a cut that is on another branch would bring the whole file into memory.
            for count, line in enumerate(ancestors, 1):
                if line.start == first.start:
                    return list(islice(self.path(compaction), 1, 1 + count))
        return []

    def _entry_for(self, line: Line | None) -> Line | None:
        """Pass through markers and unknown types to the entry that they stand for."""
        seen = set()
        while line and line.kind in (LEAF, UNKNOWN):
            if line.start in seen:
                return None
            seen.add(line.start)
            move = self._move(line) if line.kind == LEAF else None
            line = move[0] if move else self._named(line.parent_id, line)
        return line

    def _link(self, line: Line) -> Line | None:
        if line.flags & HAS_PARENT and (line.flags & SIDE or line.parent_id != self.cursor_before(line.start)):
            return self._named(line.parent_id, line)
        return self._leaf_before(line.start)

    def _leaf_before(self, offset: int) -> Line | None:
        for line in self.backwards(offset):
            if line.kind in ENTRY_KINDS and not line.flags & SIDE:
                return line
            if line.kind == LEAF and (move := self._move(line)):
                return move[0]
        return None

    def _move(self, marker: Line) -> tuple[Line | None, str | None] | None:
        """The leaf and the cursor that a marker sets. None if it is ignored, for naming what is not before it."""
        fields = marker.fields()
        target_id = fields.get("targetId", False)
        cursor_id = fields.get("appendParentId", target_id)
        named = {}
        for entry_id in (target_id, cursor_id):
            if entry_id is not None:
                if not isinstance(entry_id, str) or not (line := self._find(entry_id, marker.start)):
                    return None
                named[entry_id] = line
        return named.get(target_id), cursor_id

    def _named(self, entry_id: str | None, by: Line) -> Line | None:
        """The line that another one refers to. If there is none, the nearest damaged line is taken to have been it."""
        if entry_id is None:
            return None
        if found := self._find(entry_id, by.start) or self._find(entry_id, self.size, stop=by.start):
            return found
        damaged = next((line for line in self.backwards(by.start) if line.kind == DAMAGED), None)
        return damaged and replace(damaged, flags=0, parent_id=None)

    def _find(self, entry_id: str, offset: int, stop: int = 0) -> Line | None:
        for line in self.backwards(offset):
            if line.start < stop:
                break
            if line.id == entry_id and line.kind != HEADER:
                return line
            # A writer that does not look for a torn end glues its next entry on to it.
            if line.kind == DAMAGED and f'"id":"{entry_id}"' in str(line.raw, "utf-8", "replace"):
                return line
        return None
