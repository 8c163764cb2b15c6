"""The sole right to write a session's transcript."""

from __future__ import annotations

import logging
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Final, TypeVar

import trio

from clawtrio.clock import iso_time
from clawtrio.envelope import Outcome, Outgoing
from clawtrio.errors import InvalidRequest, StorageError
from clawtrio.storage.local import disk, turns
from clawtrio.storage.local.cache import SizedCache
from clawtrio.storage.local.paths import locate, transcript_name
from clawtrio.storage.local.sessions import Sessions
from clawtrio.storage.local.table import Touched
from clawtrio.storage.local.threads import on_disk
from clawtrio.storage.local.transcript_file import TranscriptFile, reading
from clawtrio.storage.rows import RowChanges, SessionRow, changed, read_row
from clawtrio.transcript.branch import Branch, read_branch
from clawtrio.transcript.entries import Entry, Header
from clawtrio.transcript.file import VERSION, copy_branch, encode_entries, move_marker
from clawtrio.transcript.source import Source

log = logging.getLogger("clawtrio.storage")

T = TypeVar("T")

_VERIFIED_FOR_S: Final = 1.0
_BRANCH_OVERHEAD_BYTES: Final = 2000
_ITEM_OVERHEAD_BYTES: Final = 500
_OF_ONE_SESSION: Final = {"sessionId": None, "sessionFile": None, "sessionStartedAt": None}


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


class Claims:
    def __init__(self, sessions: Sessions) -> None:
        self.sessions = sessions
        self.locks = NamedLocks()
        self.idle: SizedCache[TranscriptFile] = SizedCache(int(sessions.config.own.context_cache_mb * 2**20))
        """Transcripts that nobody has claimed, with their decoded branches."""

    @asynccontextmanager
    async def claim(self, key: str, fields: RowChanges | None = None) -> AsyncIterator[LocalClaim]:
        await trio.lowlevel.checkpoint_if_cancelled()
        with ExitStack() as held:
            claim = LocalClaim(self, key, held)
            await claim.begin(fields or {})
            try:
                yield claim
            finally:
                await claim.end()

    def name_of(self, row: SessionRow) -> str:
        """What a row's transcript is locked and cached under."""
        table = self.sessions.table_for(row.key)
        assert table is not None
        return f"{table.folder}/{transcript_name(table.folder, row.stored)}"

    def idle_transcript(self, key: str) -> TranscriptFile | None:
        row = self.sessions.cached(key)
        return self.idle.get(self.name_of(row)) if row else None


class LocalClaim:
    row: SessionRow

    def __init__(self, claims: Claims, key: str, held: ExitStack) -> None:
        self._claims, self._sessions, self._key, self._held = claims, claims.sessions, key, held
        self._agent = self._sessions.agent_for(key)
        self._table, self._clock = self._sessions.table_of(self._agent), self._sessions.clock
        self._name, self._file = "", TranscriptFile(self._table.folder)  # Until `begin` has found the real ones.
        self._saving = f"saving {key}"  # The lock that keeps this claim's own writes apart.
        self._unsaved: list[Entry] = []
        self._is_moved = self._is_deleted = self._is_ended = False
        self._needs_start_time = False

    async def begin(self, fields: RowChanges) -> None:
        key, sessions, locks = self._key, self._sessions, self._claims.locks

        def ensure(db: sqlite3.Connection) -> Touched:
            old = self._table.get(db, key)
            return {key: old} if old and old.is_row else self._table.create(db, key, old, fields, self._clock())

        await locks.hold(key, self._held)
        transcript_lock = self._held.enter_context(ExitStack())
        while True:  # The row may change while we wait for its transcript.
            row = sessions.cached(key) or await sessions.write(key, ensure)
            assert row is not None
            if (name := self._claims.name_of(row)) == self._name:
                break
            transcript_lock.close()
            self._name = name
            if not await locks.hold(name, transcript_lock):
                break
        self.row = row
        sessions.followers[key] = self._follow
        self._held.callback(sessions.followers.pop, key)
        await self._open()
        self._held.callback(self._put_back)

    async def end(self) -> None:
        """Wait for a write that another task began on this claim, so that the next holder is the only writer."""
        with trio.CancelScope(shield=True):
            await self._claims.locks.acquire(self._saving)
        self._claims.locks.release(self._saving)
        self._is_ended = True

    async def _open(self) -> None:
        file = self._claims.idle.take(self._name)
        if file is None or trio.current_time() - file.verified_at > _VERIFIED_FOR_S:
            file = await on_disk(self._verify_or_read, file)
        file.verified_at = float("-inf")
        self._file = file
        self._follow(self.row)

    def _verify_or_read(self, cached: TranscriptFile | None) -> TranscriptFile:
        if cached is not None and cached.is_unchanged():
            return cached
        return TranscriptFile.open(self._table.folder, self.row, self._agent.workspace, self._clock())

    def _put_back(self) -> None:
        self._file.close()
        if self._file.in_step and not (self._unsaved or self._is_moved or self._is_deleted):
            size = _BRANCH_OVERHEAD_BYTES + self.branch.size_bytes + _ITEM_OVERHEAD_BYTES * len(self.branch.items)
            self._claims.idle.put(self._name, self._file, size)

    def _follow(self, row: SessionRow | None) -> None:
        if row is None or row.session_id != self.row.session_id:
            return
        started_at = self._file.started_at
        self._needs_start_time = row.session_started_at is None and started_at is not None
        # It is stored with the next commit. A write now would move `updatedAt`, by which an idle session is known.
        self.row = read_row(row.key, row.stored | {"sessionStartedAt": started_at}) if self._needs_start_time else row

    @property
    def branch(self) -> Branch:
        return self._file.branch

    @property
    def size_bytes(self) -> int:
        return self._file.size_bytes

    @property
    def unsaved(self) -> Sequence[Entry]:
        return tuple(self._unsaved)

    def append(self, entry: Entry) -> None:
        self.branch.apply(entry)
        self._unsaved.append(entry)

    async def commit(
        self, changes: RowChanges | None = None, outcomes: Sequence[Outcome] = (), outbox: Sequence[Outgoing] = ()
    ) -> None:
        with trio.CancelScope(shield=True):
            await self._claims.locks.acquire(self._saving)
            try:
                await self._save_entries()
            finally:
                self._claims.locks.release(self._saving)
            if changes or outcomes or outbox:
                await self._save_rest(changes or {}, outcomes, outbox)

    async def _save_entries(self) -> None:
        if not (entries := self._unsaved.copy()):
            return
        if self._is_ended:
            raise InvalidRequest(f"The claim on {self._key} has ended.")
        lines = encode_entries(entries)
        if self._is_moved:
            parent_id, now = entries[0].parent_id, iso_time(self._clock())
            lines = await self._read(lambda source: move_marker(source, parent_id, now)) + lines
        if not self._is_deleted:
            await on_disk(self._file.append, lines, self._header)
        del self._unsaved[: len(entries)]
        self._is_moved = self._is_moved and self.branch.cursor != entries[-1].id

    async def _save_rest(self, changes: RowChanges, outcomes: Sequence[Outcome], outbox: Sequence[Outgoing]) -> None:
        key, table, session_id = self._key, self._table, self.row.session_id
        if self._needs_start_time:
            changes = {"sessionStartedAt": self.row.session_started_at, **changes}

        def write(db: sqlite3.Connection) -> Touched:
            turns.settle(db, outcomes, outbox)
            old = table.get(db, key)
            if old is None or not old.is_row or old.value["sessionId"] != session_id:
                return {}  # A hand edit has removed the session or put another in its place, and that stands.
            return {key: table.update(db, old, changed(old.value, changes), self._clock())}

        if not await self._sessions.write(key, write):
            self.row = read_row(key, changed(self.row.stored, changes))

    def _header(self, parent: Path | None = None) -> Header:
        return Header(
            version=VERSION,
            id=self.row.session_id,
            timestamp=iso_time(self._clock()),
            cwd=str(self._agent.workspace),
            parent_session=str(parent) if parent else None,
        )

    async def restart(self, fields: RowChanges) -> None:
        key, table, kept = self._key, self._table, {**fields, **_OF_ONE_SESSION}
        with trio.CancelScope(shield=True):
            row, _ = await self._leave(
                lambda db: table.create(db, key, table.get(db, key), kept, self._clock()), "reset"
            )
            assert row is not None
            self.row, self._name = row, self._claims.name_of(row)
            self._file, self._needs_start_time = TranscriptFile(Path(self._name)), False
            self._is_deleted = False
            await self._claims.locks.hold(self._name, self._held)

    async def delete(self) -> list[Path]:
        def remove(db: sqlite3.Connection) -> Touched:
            self._table.delete(db, self._key, self._clock())
            return {self._key: None}

        with trio.CancelScope(shield=True):
            _, archives = await self._leave(remove, "deleted")
        self._is_deleted, self._file.branch = True, Branch()
        return archives

    async def _leave(
        self, change_row: Callable[[sqlite3.Connection], Touched], reason: str
    ) -> tuple[SessionRow | None, list[Path]]:
        """The row goes first. A crash after it leaves a whole transcript that no row names, never the reverse."""
        name, path, is_shared = self._name.removeprefix(f"{self._table.folder}/"), self._file.path, False

        def write(db: sqlite3.Connection) -> Touched:
            nonlocal is_shared
            touched = change_row(db)
            is_shared = self._table.names_transcript(db, name)
            return touched

        with ExitStack() as held:
            await self._claims.locks.hold(self._saving, held)
            row = await self._sessions.write(self._key, write)
            self._file.close()
            self._unsaved.clear()
            self._is_moved = False
            try:
                return row, [] if is_shared else await on_disk(_archive, path, reason, self._clock())
            except StorageError as error:
                log.warning("%s is no longer in use, but keeps its name. %s", path, error)
                return row, []

    async def branch_at(self, entry_id: str) -> Branch:
        await self.commit()
        return await self._read(lambda source: read_branch(source, entry_id))

    async def _read(self, read: Callable[[Source], T]) -> T:
        def work() -> T:
            with reading(self._file.path) as source:
                return read(source)

        return await on_disk(work)

    def move_to(self, branch: Branch) -> None:
        self._file.branch, self._is_moved = branch, True

    async def adopt(self, parent: SessionRow, entry_id: str | None) -> None:
        if self.branch.cursor is not None:
            raise InvalidRequest(f"The session {self._key} has begun, so it cannot take the context of another.")
        folder = self._sessions.agent_for(parent.key).sessions_dir

        def copy() -> None:
            with reading(path := locate(folder, parent)) as source:
                lines = copy_branch(source, entry_id)
            self._file.append(lines, lambda: self._header(path))
            self._file.read()

        await on_disk(copy)


def _archive(path: Path, reason: str, now: int) -> list[Path]:
    return [disk.archive(path, reason, now)] if path.exists() else []
