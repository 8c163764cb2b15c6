"""Pages of a transcript's active branch, for people to read."""

from __future__ import annotations

from typing import Any

from msgspec import Struct


class HistoryRow(Struct, frozen=True):
    entry_id: str
    message: dict[str, Any]
    """As stored, in pi's shape. A compaction appears in its place, with the role `compactionSummary`."""


class HistoryPage(Struct, frozen=True):
    rows: list[HistoryRow]
    """The oldest first."""
    before: str | None
    """An opaque cursor that gives the page before this one, at no greater cost. None at the start."""
