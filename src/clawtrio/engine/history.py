"""A transcript as people see it: up to date, and without what was silent."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Final

from msgspec import to_builtins

from clawtrio.context.silence import visible_text
from clawtrio.transcript.entries import Entry, MessageEntry
from clawtrio.transcript.history import HistoryPage, HistoryRow

HEARTBEAT_RUN_PREFIX: Final = "heartbeat:"
MAX_FURTHER_READS: Final = 100


async def read_visible(
    read: Callable[[int, str | None], Awaitable[HistoryPage]], limit: int, before: str | None, unsaved: Sequence[Entry]
) -> HistoryPage:
    """A page that is mostly silent, as after days of heartbeats, is filled up from further back."""
    page = await read(limit, before)
    stored = {row.entry_id for row in page.rows}
    fresh = _shown(
        HistoryRow(entry.id, to_builtins(entry.message))
        for entry in unsaved
        if isinstance(entry, MessageEntry) and entry.id not in stored
    )
    rows, wanted = _shown(page.rows), len(page.rows)
    for _ in range(MAX_FURTHER_READS):
        if page.before is None or 2 * len(rows) >= wanted:
            break
        page = await read(wanted - len(rows), page.before)
        rows[:0] = _shown(page.rows)
    return HistoryPage(rows + fresh, page.before)


def _shown(rows: Iterable[HistoryRow]) -> list[HistoryRow]:
    return [HistoryRow(row.entry_id, shown) for row in rows if (shown := _visible(row.message))]


def is_hidden(message: dict[str, Any]) -> bool:
    return message.get("display") is False or str(message.get("idempotencyKey")).startswith(HEARTBEAT_RUN_PREFIX)


def _visible(message: dict[str, Any]) -> dict[str, Any] | None:
    if is_hidden(message):
        return None
    if message.get("role") != "assistant":
        return message
    content = message.get("content") or ()
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    blocks = [block for block in blocks if isinstance(block, dict)]
    written = "".join(str(block.get("text") or "") for block in blocks if block.get("type") == "text")
    if (text := visible_text(written)) != written:
        blocks = [block for block in blocks if block.get("type") != "text"]
        if text:
            blocks.insert(sum(block.get("type") == "thinking" for block in blocks), {"type": "text", "text": text})
    says_something = text or message.get("stopReason") == "error" or any(b.get("type") == "toolCall" for b in blocks)
    return {**message, "content": blocks} if says_something else None
