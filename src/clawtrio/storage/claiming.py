"""What a claim is in every storage: a place in a line, and entries that wait to be saved."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Final, TypeVar

import trio

from clawtrio.clock import Clock, iso_time
from clawtrio.config.resolved import Agent
from clawtrio.envelope import Outcome, Outgoing
from clawtrio.errors import InvalidRequest
from clawtrio.storage.rows import RowChanges, SessionRow, read_row
from clawtrio.transcript.branch import Branch, read_branch
from clawtrio.transcript.entries import Entry, Header
from clawtrio.transcript.file import VERSION, encode_entries, move_marker
from clawtrio.transcript.source import Source

T = TypeVar("T")

OF_ONE_SESSION: Final = {"sessionId": None, "sessionFile": None, "sessionStartedAt": None}
_BRANCH_OVERHEAD_BYTES: Final = 2000
_ITEM_OVERHEAD_BYTES: Final = 500


class NamedLocks:
    """Fair locks by name. One that is free takes no memory, and is taken without a pass through the scheduler."""

    def __init__(self) -> None:
        self._waiting: dict[str, trio.lowlevel.ParkingLot] = {}

    async def acquire(self, name: str) -> bool:
        """Returns whether it had to wait."""
        if is_held := name in self._waiting:
            await self._waiting[name].park()
        else:
            self._waiting[name] = trio.lowlevel.ParkingLot()
        return is_held

    async def hold(self, name: str, until: ExitStack) -> bool:
        waited = await self.acquire(name)
        until.callback(self.release, name)
        return waited

    def release(self, name: str) -> None:
        if self._waiting[name]:
            self._waiting[name].unpark()
        else:
            del self._waiting[name]


class BaseClaim(ABC):
    row: SessionRow

    def __init__(self, key: str, agent: Agent, clock: Clock, locks: NamedLocks) -> None:
        self._key, self._agent, self._clock, self._locks = key, agent, clock, locks
        self._saving = f"saving {key}"  # The lock that keeps this claim's own writes apart.
        self._unsaved: list[Entry] = []
        self._is_moved = self._is_deleted = self._is_ended = False
        self._needs_start_time = False

    @property
    @abstractmethod
    def branch(self) -> Branch: ...

    @abstractmethod
    async def commit(
        self, changes: RowChanges | None = None, outcomes: Sequence[Outcome] = (), outbox: Sequence[Outgoing] = ()
    ) -> None: ...

    @abstractmethod
    async def _read(self, read: Callable[[Source], T]) -> T: ...

    @property
    def unsaved(self) -> Sequence[Entry]:
        return tuple(self._unsaved)

    def append(self, entry: Entry) -> None:
        self.branch.apply(entry)
        self._unsaved.append(entry)

    async def branch_at(self, entry_id: str) -> Branch:
        await self.commit()
        return await self._read(lambda source: read_branch(source, entry_id))

    async def end(self) -> None:
        """Wait for a write that another task began on this claim, so that the next holder is the only writer."""
        with trio.CancelScope(shield=True):
            await self._locks.acquire(self._saving)
        self._locks.release(self._saving)
        self._is_ended = True

    def _show(self, row: SessionRow | None, started_at: int | None) -> None:
        """Take in the session's latest row. `started_at` is from the transcript's header."""
        if row is None or row.session_id != self.row.session_id:
            return
        self._needs_start_time = row.session_started_at is None and started_at is not None
        # It is stored with the next commit. A write now would move `updatedAt`, by which an idle session is known.
        self.row = read_row(row.key, row.stored | {"sessionStartedAt": started_at}) if self._needs_start_time else row

    def _with_start_time(self, changes: RowChanges) -> RowChanges:
        return {"sessionStartedAt": self.row.session_started_at, **changes} if self._needs_start_time else changes

    async def _lines_of(self, entries: Sequence[Entry]) -> bytes:
        if self._is_ended:
            raise InvalidRequest(f"The claim on {self._key} has ended.")
        lines = encode_entries(entries)
        if self._is_moved:
            parent_id, now = entries[0].parent_id, iso_time(self._clock())
            lines = await self._read(lambda source: move_marker(source, parent_id, now)) + lines
        return lines

    def _mark_saved(self, entries: Sequence[Entry]) -> None:
        del self._unsaved[: len(entries)]
        self._is_moved = self._is_moved and self.branch.cursor != entries[-1].id

    def _size_in_cache(self) -> int | None:
        """None if the branch is not the stored one, and so is of no use to the next claim."""
        if self._unsaved or self._is_moved or self._is_deleted:
            return None
        return _BRANCH_OVERHEAD_BYTES + self.branch.size_bytes + _ITEM_OVERHEAD_BYTES * len(self.branch.items)

    def _require_empty(self) -> None:
        if self.branch.cursor is not None:
            raise InvalidRequest(f"The session {self._key} has begun, so it cannot take the context of another.")

    def _header(self, parent: Path | None = None) -> Header:
        return Header(
            version=VERSION,
            id=self.row.session_id,
            timestamp=iso_time(self._clock()),
            cwd=str(self._agent.workspace),
            parent_session=str(parent) if parent else None,
        )
