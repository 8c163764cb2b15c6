"""The sole right to write a session: its lease among the nodes, and a lock within this one."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, TypeVar

import trio

from clawtrio.clock import Clock, iso_time
from clawtrio.envelope import Outcome, Outgoing
from clawtrio.storage.claiming import OF_ONE_SESSION, BaseClaim, NamedLocks
from clawtrio.storage.local.cache import SizedCache
from clawtrio.storage.local.table import new_row
from clawtrio.storage.postgres import transcripts, turns
from clawtrio.storage.postgres.leases import Lease, Leases
from clawtrio.storage.postgres.node import Node
from clawtrio.storage.postgres.sessions import NO_ROW, Folders, Place
from clawtrio.storage.postgres.transcripts import Stored
from clawtrio.storage.rows import RowChanges, SessionRow, changed
from clawtrio.transcript.branch import Branch, read_branch
from clawtrio.transcript.decoding import epoch_ms
from clawtrio.transcript.file import copy_branch, encode_entries, ends_cleanly, read_header, upgrade
from clawtrio.transcript.source import Source

T = TypeVar("T")

# `$1` to `$3` are the node, the session's key and the epoch. The calls of a statement run in their order.
_COMMIT: Final = (
    "SELECT fence($1, $2, $3), append($4, $5, $6, $7), put_row($2, $8, $9, $10, $11, $12, $13, $14), settle($15, $16)"
)
_REWRITE: Final = "SELECT fence($1, $2, $3), archive($4, $5, false), append($6, $7, 0, $8)"
_RESTART: Final = "SELECT fence($1, $2, $3), put_row($2, $6, $7, $8, $9, $10, $11, $12), archive($4, $5, true)"
_DELETE: Final = "SELECT fence($1, $2, $3), drop_row($2), archive($4, $5, true)"


@dataclass(slots=True)
class _Transcript:
    stored: Stored = field(default_factory=Stored)
    branch: Branch = field(default_factory=Branch)
    started_at: int | None = None
    ends_cleanly: bool = True


class Claims:
    def __init__(self, node: Node, folders: Folders, clock: Clock, cache_bytes: int) -> None:
        self.folders, self.clock = folders, clock
        self.leases = Leases(node, self._verify)
        self.locks = NamedLocks()
        self.idle: SizedCache[_Transcript] = SizedCache(cache_bytes)
        self.open: dict[str, PostgresClaim] = {}

    @asynccontextmanager
    async def claim(self, key: str, fields: RowChanges | None = None) -> AsyncIterator[PostgresClaim]:
        await trio.lowlevel.checkpoint_if_cancelled()
        self.folders.agent(key)
        with ExitStack() as held:
            await self.locks.hold(key, held)
            async with self.leases.holding(key) as lease:
                claim = PostgresClaim(self, lease, held)
                await claim.begin(fields or {})
                try:
                    yield claim
                finally:
                    await claim.end()

    async def patch(self, key: str, changes: RowChanges) -> SessionRow:
        self.folders.agent(key)
        async with self.leases.holding(key) as lease, self.writing(key):
            await self.store(lease, changed(lease.row.stored, changes) if lease.row else self.new_row(key, changes))
            assert lease.row
            return lease.row

    @asynccontextmanager
    async def writing(self, key: str) -> AsyncIterator[None]:
        """A row is written whole, so only one task at a time may change it."""
        with trio.CancelScope(shield=True), ExitStack() as held:
            await self.locks.hold(f"saving {key}", held)
            yield

    def new_row(self, key: str, fields: RowChanges) -> dict[str, Any]:
        return new_row(key, self.folders.agent(key).sessions_dir, fields, self.clock())

    async def store(
        self,
        lease: Lease,
        stored: dict[str, Any] | None,
        appended: tuple[str, str, int, bytes] | tuple[None, ...] = (None,) * 4,
        outcomes: Sequence[Outcome] = (),
        outbox: Sequence[Outgoing] = (),
    ) -> int | None:
        """One fenced statement. Returns the id of the transcript that it added to."""
        row, columns = self.folders.stamped(lease, stored, self.clock()) if stored else (lease.row, NO_ROW)
        values = (*appended, *columns, *turns.endings(outcomes, outbox))
        [(_, transcript_id, *_)] = await lease.term.insist(_COMMIT, lease.name, lease.epoch, *values)
        lease.row = row
        if stored and (claim := self.open.get(lease.name)):
            claim.follow()
        return None if transcript_id is None else int(transcript_id)

    def _verify(self, row: SessionRow, stored: Stored) -> None:
        name = str(self.folders.place(row))
        if (cached := self.idle.get(name)) and cached.stored != stored:
            self.idle.take(name)


class PostgresClaim(BaseClaim):
    _place: Place

    def __init__(self, claims: Claims, lease: Lease, held: ExitStack) -> None:
        super().__init__(lease.name, claims.folders.agent(lease.name), claims.clock, claims.locks)
        self._claims, self._lease, self._held = claims, lease, held
        self._transcript = _Transcript()

    async def begin(self, fields: RowChanges) -> None:
        claims, lease, is_new = self._claims, self._lease, False
        if lease.row is None:
            async with claims.writing(self._key):
                if lease.row is None:
                    await claims.store(lease, claims.new_row(self._key, fields))
                    is_new = not (fields.get("sessionId") or fields.get("sessionFile"))
        assert lease.row
        await self._hold(lease.row)
        if not is_new:
            self._transcript = claims.idle.take(str(self._place)) or await self._load()
        self.follow()
        claims.open[self._key] = self
        self._held.callback(self._put_back)

    async def _hold(self, row: SessionRow) -> None:
        self.row, self._place = row, self._claims.folders.place(row)
        await self._locks.hold(str(self._place), self._held)

    async def _load(self) -> _Transcript:
        stored = await transcripts.find(self._lease.term.ask, self._place)
        began = iso_time(self.row.session_started_at or self._clock())

        def load(source: Source) -> _Transcript | bytes:
            if pieces := upgrade(source, self.row.session_id, str(self._agent.workspace), began):
                return b"".join(pieces)
            header = read_header(source)
            started_at = epoch_ms(header.timestamp) if header else None
            return _Transcript(stored, read_branch(source), started_at, ends_cleanly(source))

        loaded = await transcripts.read(self._lease.term.ask, stored, load)
        if isinstance(loaded, bytes):
            await self._fenced(_REWRITE, stored.id, self._archive_name("bak"), *self._place, loaded)
            return await self._load()
        return loaded

    def _put_back(self) -> None:
        del self._claims.open[self._key]
        if size := self._size_in_cache():
            self._claims.idle.put(str(self._place), self._transcript, size)

    def follow(self) -> None:
        self._show(self._lease.row, self._transcript.started_at)

    @property
    def branch(self) -> Branch:
        return self._transcript.branch

    @property
    def size_bytes(self) -> int:
        return self._transcript.stored.size

    async def commit(
        self, changes: RowChanges | None = None, outcomes: Sequence[Outcome] = (), outbox: Sequence[Outgoing] = ()
    ) -> None:
        async with self._claims.writing(self._key):
            entries, row, stored = self._unsaved.copy(), self._lease.row, None
            lines = await self._lines_of(entries) if entries and not self._is_deleted else b""
            if row and row.session_id == self.row.session_id and (changes or outcomes or outbox):
                stored = changed(row.stored, self._with_start_time(changes or {}))
            if lines:
                await self._append(lines, None, stored, outcomes, outbox)
            elif stored or outcomes or outbox:
                await self._claims.store(self._lease, stored, outcomes=outcomes, outbox=outbox)
            if entries:
                self._mark_saved(entries)

    async def _append(
        self,
        lines: bytes,
        parent: Path | None,
        stored: dict[str, Any] | None = None,
        outcomes: Sequence[Outcome] = (),
        outbox: Sequence[Outgoing] = (),
    ) -> None:
        transcript, size = self._transcript, self.size_bytes
        if not size:
            lines = encode_entries([header := self._header(parent)]) + lines
            transcript.started_at = epoch_ms(header.timestamp)
        elif not transcript.ends_cleanly:
            lines = b"\n" + lines
        its_id = await self._claims.store(self._lease, stored, (*self._place, size, lines), outcomes, outbox)
        transcript.stored, transcript.ends_cleanly = Stored(its_id, size + len(lines)), True

    async def restart(self, fields: RowChanges) -> None:
        claims = self._claims
        async with claims.writing(self._key):
            stored = claims.new_row(self._key, {**fields, **OF_ONE_SESSION})
            row, columns = claims.folders.stamped(self._lease, stored, self._clock())
            await self._fenced(_RESTART, self._transcript.stored.id, self._archive_name("reset"), *columns)
            self._start_over(row)
            await self._hold(row)

    async def delete(self) -> list[Path]:
        async with self._claims.writing(self._key):
            name = self._archive_name("deleted")
            is_archived = await self._fenced(_DELETE, self._transcript.stored.id, name)
            self._start_over(None)
        return [self._agent.sessions_dir / name] if is_archived else []

    def _start_over(self, row: SessionRow | None) -> None:
        self._lease.row, self._is_deleted, self._transcript = row, row is None, _Transcript()
        self._is_moved = self._needs_start_time = False
        self._unsaved.clear()

    def _archive_name(self, reason: str) -> str:
        return f"{self._place.file}.{reason}.{iso_time(self._clock()).replace(':', '-')}"

    async def _fenced(self, statement: str, *values: Any) -> Any:
        [results] = await self._lease.term.insist(statement, self._key, self._lease.epoch, *values)
        return results[-1]

    async def _read(self, read: Callable[[Source], T]) -> T:
        return await transcripts.read(self._lease.term.ask, self._transcript.stored, read)

    def move_to(self, branch: Branch) -> None:
        self._transcript.branch, self._is_moved = branch, True

    async def adopt(self, parent: SessionRow, entry_id: str | None) -> None:
        self._require_empty()
        ask, folders = self._lease.term.ask, self._claims.folders
        place = folders.place(parent)
        original = await transcripts.find(ask, place)
        lines = await transcripts.read(ask, original, lambda source: copy_branch(source, entry_id))
        async with self._claims.writing(self._key):
            await self._append(lines, folders.agent(parent.key).sessions_dir / place.file)
            self._transcript = await self._load()
