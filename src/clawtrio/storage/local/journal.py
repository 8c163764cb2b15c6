"""The journal's connections: one that writes, with group commit, and two that read beside it."""

from __future__ import annotations

import logging
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Final, Generic, TypeVar

import trio

from clawtrio.clock import Clock
from clawtrio.errors import StorageError
from clawtrio.storage.local import disk, schema
from clawtrio.storage.local.threads import on_disk

log = logging.getLogger("clawtrio.storage")

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]
"""Runs in a thread. It may be rolled back and run again, so it changes nothing but the database."""

_COMMITS_PER_CHECKPOINT: Final = 64
_MAX_GROUP: Final = 256
_READER_CACHE_PAGES: Final = 16
"""Every write empties a reader's cache. Whichever thread reads next fills it again, and malloc keeps that much for each
thread, so a larger one costs memory many times over and saves nothing."""


class _Job(Generic[T]):
    result: T

    def __init__(self, work: Work[T], then: Callable[[T], None] | None) -> None:
        self.work, self.then = work, then
        self.error: Exception | None = None
        self.done = False
        self.woken = trio.Event()


class _Reader:
    def __init__(self) -> None:
        self.db: sqlite3.Connection | None = None
        self.generation = 0
        self.turn = trio.Lock()


class Journal:
    """Whoever finds the writer idle runs a transaction for all who wait, so a lone write costs one thread hop."""

    def __init__(self, path: Path, clock: Clock, load: Work[None]) -> None:
        """`load` begins the first transaction, and again that of a journal which takes the place of a damaged one."""
        self._path, self._clock, self._load = path, clock, load
        self._db: sqlite3.Connection | None = None
        self._inode = 0
        self._waiting: list[_Job[Any]] = []
        self._busy = False
        self._commits = 0
        self._foreground, self._background = _Reader(), _Reader()
        self._is_loaded = self._is_closed = False
        self.generation = 0
        """Goes up when the journal is replaced."""

    async def close(self) -> None:
        with trio.CancelScope(shield=True):
            async with self._foreground.turn, self._background.turn:
                while self._busy:
                    with suppress(StorageError):
                        await self.write(lambda db: None)
                self._is_closed = True
                await on_disk(self._close)

    def _close(self) -> None:
        for db in (self._foreground.db, self._background.db, self._db):
            if db is not None:
                db.close()

    async def write(self, work: Work[T], then: Callable[[T], None] | None = None) -> T:
        """Run `work` in a durable transaction. `then` gets its result on the event loop, in the order of the writes."""
        job = _Job(work, then)
        self._waiting.append(job)
        with trio.CancelScope(shield=True):
            if self._busy:
                await self._wait(job)
            if not job.done:
                await self._lead()
        if isinstance(job.error, OSError | sqlite3.Error):
            raise disk.refusal(job.error) from job.error
        if job.error is not None:
            raise job.error
        return job.result

    async def _wait(self, job: _Job[Any]) -> None:
        try:
            await job.woken.wait()
        except KeyboardInterrupt:  # It passes the shield. The lead must not be handed to a task that has left.
            if job in self._waiting:
                self._waiting.remove(job)
                if job.woken.is_set():
                    self._pass_lead()
            raise

    def _pass_lead(self) -> None:
        self._busy = bool(self._waiting)
        if self._waiting:
            self._waiting[0].woken.set()

    async def _lead(self) -> None:
        self._busy = True
        group, self._waiting = self._waiting[:_MAX_GROUP], self._waiting[_MAX_GROUP:]
        try:
            await trio.to_thread.run_sync(self._run_group, group)
            for job in group:
                if job.then is not None and job.error is None:
                    job.then(job.result)
        except BaseException as error:
            for job in group:
                job.error = OSError(f"the write was interrupted ({error!r})")
            raise
        finally:
            self._commits += 1
            for job in group:
                job.done = True
                job.woken.set()
            self._pass_lead()

    def _run_group(self, group: list[_Job[Any]]) -> None:
        try:
            self._transact_mending(group)
        except Exception as error:
            if len(group) == 1:
                group[0].error = error
                return
            for job in group:  # One bad write must not fail the others.
                self._run_group([job])

    def _transact_mending(self, group: list[_Job[Any]]) -> None:
        try:
            self._transact(group)
        except Exception as error:
            if not schema.is_damage(error):
                raise
            self._set_aside(error)
            self._transact(group)

    def _transact(self, group: list[_Job[Any]]) -> None:
        if self._db is None:
            self._db, self._inode = self._connect(), self._path.stat().st_ino
        with _transaction(self._db, "BEGIN IMMEDIATE") as db:
            self._require_file()
            if not self._is_loaded:
                self._load(db)
            for job in group:
                job.result = job.work(db)
            disk.commit(db)
        self._is_loaded = True

    def _connect(self) -> sqlite3.Connection:
        if self._is_closed:
            raise OSError("the storage is closed")
        return schema.connect(self._path)

    def _set_aside(self, damage: Exception) -> None:
        kept = disk.archive_name(self._path, "damaged", self._clock())
        for suffix in ("-wal", "-shm", ""):
            with suppress(FileNotFoundError):
                disk.rename(Path(f"{self._path}{suffix}"), Path(f"{kept}{suffix}"))
        log.error("The journal is damaged (%s). What is left of it is now %s.", damage, kept)
        if self._db is not None:
            self._db.close()
        self._db, self._is_loaded = None, False
        self.generation += 1

    async def read(self, work: Work[T], *, slow: bool = False) -> T:
        """Run `work` on a snapshot, without holding up any write. Slow reads wait only for each other."""
        reader = self._background if slow else self._foreground
        async with reader.turn:
            try:
                return await on_disk(self._read, reader, work)
            except Exception as error:
                cause = error.__cause__ if isinstance(error, StorageError) else error
                if self._is_loaded and not schema.is_damage(cause):
                    raise
        return await self.write(work)  # The writer meets the same damage, and mends it.

    def _require_file(self) -> None:
        """Writes to a journal that has been deleted would succeed, and be lost. This makes that count as damage."""
        with suppress(FileNotFoundError):
            if self._path.stat().st_ino == self._inode:
                return
        raise schema.JournalGone("its file was deleted or replaced")

    def _read(self, reader: _Reader, work: Work[T]) -> T:
        with _transaction(self._connection(reader), "BEGIN") as db:
            return work(db)

    def _connection(self, reader: _Reader) -> sqlite3.Connection:
        if not self._is_loaded:
            raise OSError("the journal is being replaced")
        self._require_file()
        if reader.db is None or reader.generation != self.generation:
            if reader.db is not None:
                reader.db.close()
            reader.db, reader.generation = self._connect(), self.generation
            reader.db.execute(f"PRAGMA cache_size = {_READER_CACHE_PAGES}")
        return reader.db

    async def checkpoint(self) -> None:
        """Move the log into the database once it has grown, so that no turn has to."""
        if self._commits >= _COMMITS_PER_CHECKPOINT:
            self._commits = 0
            async with self._background.turn:
                await on_disk(lambda: self._connection(self._background).execute("PRAGMA wal_checkpoint").fetchall())


@contextmanager
def _transaction(db: sqlite3.Connection, begin: str) -> Iterator[sqlite3.Connection]:
    db.execute(begin)
    try:
        yield db
    finally:
        if db.in_transaction:
            db.execute("ROLLBACK")
