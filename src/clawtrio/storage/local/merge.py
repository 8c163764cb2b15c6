"""Deciding between a row of ours and an edited one, whose editor may have started from an old copy of the file.

Each write of ours gives the row a higher `updatedAt`, so the edited row's own says which of them its editor has seen.
"""

from __future__ import annotations

import zlib
from typing import Any, Final

import msgspec

_VALUES_REMEMBERED: Final = 4
# A stale copy holds stale values of these for certain, and nobody tunes them by hand against a running session.
_BOOKKEEPING: Final = frozenset(
    {
        *("sessionId", "sessionFile", "sessionStartedAt", "lastInteractionAt"),
        *("status", "startedAt", "endedAt", "runtimeMs", "abortedLastRun", "systemSent"),
        *("inputTokens", "outputTokens", "cacheRead", "cacheWrite", "totalTokens", "totalTokensFresh"),
        *("estimatedCostUsd", "compactionCount", "memoryFlushAt", "memoryFlushCompactionCount"),
        "memoryFlushFailureCount",
    }
)


class Trail(msgspec.Struct, array_like=True, frozen=True):
    """What we have done to a row. The default is that of a row that we have not touched."""

    born: int = 0
    """A copy of the file holds this row if it shows a change of ours from this time or later."""
    origin: int = -1
    """The `updatedAt` that it came from outside with: 0 if it had none, and -1 if it is our own."""
    first: int = 0
    changed: int = 0
    """When we first and last wrote to it."""
    fields: dict[str, list[int]] = {}
    """For each field that we changed: when we last did, and then digests of its values before, the latest first."""

    def after(self, old: dict[str, Any], new: dict[str, Any], stamp: int) -> Trail:
        fields = dict(self.fields)
        for name in old.keys() | new.keys():
            if name != "updatedAt" and old.get(name) != new.get(name):
                earlier = []
                if name not in _BOOKKEEPING or name == "sessionId":
                    earlier = list(dict.fromkeys([_digest(old.get(name)), *fields.get(name, ())[1:]]))
                fields[name] = [max(stamp, updated_at(new)), *earlier[:_VALUES_REMEMBERED]]
        origin = updated_at(old) if old and not self.first else self.origin
        return Trail(self.born, origin, self.first or stamp, stamp, fields)

    def once_held(self, name: str, value: Any) -> bool:
        return _digest(value) in self.fields.get(name, ())[1:]


def _digest(value: Any) -> int:
    return zlib.crc32(msgspec.json.encode(value, order="sorted"))


def updated_at(row: Any) -> int:
    """A row's `updatedAt`, or 0 if it has none that makes sense."""
    value = row.get("updatedAt") if isinstance(row, dict) else None
    return int(value) if isinstance(value, int | float) and 0 < value < 2**53 else 0


def merge_row(ours: dict[str, Any], trail: Trail, edit: dict[str, Any], file_seen: int) -> dict[str, Any]:
    """The edited row, with those changes of ours that its editor has not seen.

    `file_seen` is how far the whole file shows that the editor has seen.
    """
    seen, latest = updated_at(edit), updated_at(ours)
    if file_seen >= trail.changed and seen <= latest:
        return edit
    if "sessionId" in edit:
        is_retired = edit["sessionId"] != ours["sessionId"] and trail.once_held("sessionId", edit["sessionId"])
        if is_retired and seen > latest:
            seen = 0  # A program that sets `updatedAt` has worked on a copy from before a reset.
        elif seen > latest or (seen < trail.first and seen != trail.origin):
            return edit  # The row never had that time, so it is not from an old copy.
    merged = dict(edit)
    for name, (changed_at, *_) in trail.fields.items():
        if changed_at > seen and (name in _BOOKKEEPING or trail.once_held(name, edit.get(name))):
            if name in ours:
                merged[name] = ours[name]
            else:
                merged.pop(name, None)
    if updated_at(edit) < latest:
        merged["updatedAt"] = latest
    return merged
