"""What subscribers hear of sessions: the changes of their rows, and each message that joins their history."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

import trio
from msgspec import to_builtins

from clawtrio.engine.history import HEARTBEAT_RUN_PREFIX
from clawtrio.errors import ClawtrioError
from clawtrio.events import MessageAdded
from clawtrio.gateway.hub import Gateway, Operator
from clawtrio.gateway.protocol import Json, present
from clawtrio.gateway.views import MAX_SHOWN_CHARS, RowViewer, stored_message_view
from clawtrio.logs import contained
from clawtrio.transcript.history import HistoryRow

MAX_UNTOLD_CHANGES: Final = 10_000
_REMEMBERED_ROWS: Final = 1000
_PAGE_SIZES: Final = (8, 64, 1000)


@dataclass(slots=True)
class _Tail:
    """How far the history of a busy session has been told."""

    since_ms: int
    """For when the entry is not in the history: it is hidden, or a reset has taken it away."""
    entry_id: str | None
    is_entry_told: bool = False
    is_behind: bool = False
    is_reading: bool = False
    is_running: bool = False

    def untold(self, rows: Sequence[HistoryRow]) -> Sequence[HistoryRow]:
        for at, row in enumerate(rows):
            if row.entry_id == self.entry_id:
                return rows[at + self.is_entry_told :]
        return [row for row in rows if isinstance(time := row.message.get("timestamp"), int) and time >= self.since_ms]


class Subscriptions:
    """Messages are read back from the history, so they have its ids and hide what it hides. No turn waits for that."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._engine = gateway, gateway.engine
        self._tails: dict[str, _Tail] = {}
        self._told: deque[tuple[str, str]] = deque(maxlen=_REMEMBERED_ROWS)
        """A row can be read, and its tail be done with, before word of it comes and begins another tail."""
        self._note_change, self._changes = trio.open_memory_channel[tuple[str, Json]](MAX_UNTOLD_CHANGES)
        gateway.add_events("sessions.changed", "session.message")

    def row_changed(self, key: str, **change: str) -> None:
        if self._gateway.subscribers:
            with suppress(trio.WouldBlock):
                self._note_change.send_nowait((key, change))

    async def tell_changes(self) -> None:
        """A row can only be read with an `await`, so changes go out from here, in their order."""
        async for key, change in self._changes:
            with contained(f"Telling of a change in {key}"), suppress(ClawtrioError):
                payload = {**await self._row(key), "sessionKey": key, "ts": self._engine.clock(), **change}
                self._gateway.broadcast("sessions.changed", payload, self._gateway.subscribers)

    def message_added(self, event: MessageAdded) -> None:
        key, lean = event.session_key, self._listeners(event.session_key, lean=True)
        if lean and not event.run_id.startswith(HEARTBEAT_RUN_PREFIX):
            row = HistoryRow(event.entry_id, to_builtins(event.message))
            self._tell(key, row, present(runId=event.run_id or None), lean)
        if tail := self._follow(key, event.message.timestamp, event.entry_id):
            tail.is_running |= bool(event.run_id)

    def history_grew(self, key: str, run_began_ms: int, *, is_running: bool) -> None:
        if tail := self._follow(key, run_began_ms, None):
            tail.is_running = is_running

    def _follow(self, key: str, since_ms: int, entry_id: str | None) -> _Tail | None:
        if not self._listeners(key, lean=False):
            self._tails.pop(key, None)
            return None
        tail = self._tails.setdefault(key, _Tail(since_ms, entry_id))
        tail.is_behind = True
        if not tail.is_reading:
            tail.is_reading = True
            self._gateway.nursery.start_soon(self._catch_up, key, tail)
        return tail

    async def _catch_up(self, key: str, tail: _Tail) -> None:
        while tail.is_behind and self._tails.get(key) is tail:
            tail.is_behind = False
            with contained(f"Telling of a message in {key}"), suppress(ClawtrioError):
                rows, session = await self._read_untold(key, tail), await self._row(key)
                for row in rows:
                    tail.entry_id, tail.is_entry_told = row.entry_id, True
                    if (row.entry_id, key) not in self._told:
                        self._told.append((row.entry_id, key))
                        self._tell(key, row, {**session, "session": session}, self._listeners(key, lean=False))
        tail.is_reading = False
        if not tail.is_running and self._tails.get(key) is tail:
            del self._tails[key]

    async def _read_untold(self, key: str, tail: _Tail) -> Sequence[HistoryRow]:
        for limit in _PAGE_SIZES:
            page = await self._engine.sessions.history(key, limit)
            if len(untold := tail.untold(page.rows)) < len(page.rows) or page.before is None:
                break
        return untold

    async def _row(self, key: str) -> Json:
        row = await self._engine.sessions.get(key)
        return RowViewer(self._engine).row(row) if row else {}

    def _listeners(self, key: str, *, lean: bool) -> list[Operator]:
        gateway = self._gateway
        of_this_one = (operator for operator, keys in gateway.followed.items() if key in keys)
        return [operator for operator in {*gateway.subscribers, *of_this_one} if operator.is_lean == lean]

    def _tell(self, key: str, row: HistoryRow, about: Json, to: list[Operator]) -> None:
        message = stored_message_view(row.entry_id, row.message, MAX_SHOWN_CHARS, False)
        payload = {**about, "sessionKey": key, "messageId": row.entry_id, "message": message}
        self._gateway.broadcast("session.message", payload, to)
