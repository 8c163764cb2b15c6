"""The sole right to write a session's transcript."""

from __future__ import annotations

import logging
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Final, TypeVar

import trio

from clawtrio.envelope import Outcome, Outgoing
from clawtrio.errors import StorageError
from clawtrio.storage.claiming import OF_ONE_SESSION, BaseClaim, NamedLocks
from clawtrio.storage.local import disk, turns
from clawtrio.storage.local.cache import SizedCache
from clawtrio.storage.local.paths import locate, transcript_name
from clawtrio.storage.local.sessions import Sessions
from clawtrio.storage.local.table import Touched
from clawtrio.storage.local.threads import on_disk
from clawtrio.storage.local.transcript_file import TranscriptFile, reading
from clawtrio.storage.rows import RowChanges, SessionRow, changed, read_row
from clawtrio.transcript.branch import Branch
from clawtrio.transcript.file import copy_branch
from clawtrio.transcript.source import Source

log = logging.getLogger("clawtrio.storage")

T = TypeVar("T")

_VERIFIED_FOR_S: Final = 1.0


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


class LocalClaim(BaseClaim):
    def __init__(self, claims: Claims, key: str, held: ExitStack) -> None:
        super().__init__(key, claims.sessions.agent_for(key), claims.sessions.clock, claims.locks)
        self._claims, self._sessions, self._held = claims, claims.sessions, held
        self._table = self._sessions.table_of(self._agent)
        self._name, self._file = "", TranscriptFile(self._table.folder)  # Until `begin` has found the real ones.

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
        if self._file.in_step and (size := self._size_in_cache()):
            self._claims.idle.put(self._name, self._file, size)

    def _follow(self, row: SessionRow | None) -> None:
        self._show(row, self._file.started_at)

    @property
    def branch(self) -> Branch:
        return self._file.branch

    @property
    def size_bytes(self) -> int:
        return self._file.size_bytes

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
        lines = await self._lines_of(entries)
        if not self._is_deleted:
            await on_disk(self._file.append, lines, self._header)
        self._mark_saved(entries)

    async def _save_rest(self, changes: RowChanges, outcomes: Sequence[Outcome], outbox: Sequence[Outgoing]) -> None:
        key, table, session_id = self._key, self._table, self.row.session_id
        changes = self._with_start_time(changes)

        def write(db: sqlite3.Connection) -> Touched:
            turns.settle(db, outcomes, outbox)
            old = table.get(db, key)
            if old is None or not old.is_row or old.value["sessionId"] != session_id:
                return {}  # A hand edit has removed the session or put another in its place, and that stands.
            return {key: table.update(db, old, changed(old.value, changes), self._clock())}

        if not await self._sessions.write(key, write):
            self.row = read_row(key, changed(self.row.stored, changes))

    async def restart(self, fields: RowChanges) -> None:
        key, table, kept = self._key, self._table, {**fields, **OF_ONE_SESSION}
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

    async def _read(self, read: Callable[[Source], T]) -> T:
        def work() -> T:
            with reading(self._file.path) as source:
                return read(source)

        return await on_disk(work)

    def move_to(self, branch: Branch) -> None:
        self._file.branch, self._is_moved = branch, True

    async def adopt(self, parent: SessionRow, entry_id: str | None) -> None:
        self._require_empty()
        folder = self._sessions.agent_for(parent.key).sessions_dir

        def copy() -> None:
            with reading(path := locate(folder, parent)) as source:
                lines = copy_branch(source, entry_id)
            self._file.append(lines, lambda: self._header(path))
            self._file.read()

        await on_disk(copy)


def _archive(path: Path, reason: str, now: int) -> list[Path]:
    return [disk.archive(path, reason, now)] if path.exists() else []
