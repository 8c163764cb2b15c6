"""What storage does in the background: it keeps `sessions.json` current, and removes what has expired."""

from __future__ import annotations

import logging
import sqlite3
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Final

import trio

from clawtrio import keys
from clawtrio.errors import ClawtrioError
from clawtrio.storage.local import turns
from clawtrio.storage.local.claims import Claims
from clawtrio.storage.local.store_file import StoreFile
from clawtrio.storage.local.table import Table, Touched
from clawtrio.storage.local.threads import on_disk

log = logging.getLogger("clawtrio.storage")

TICK_S: Final = 0.7
SPARE_S: Final = 5.0
FIRST_SWEEP_S: Final = 30.0
SWEEP_S: Final = 600.0
DAY_MS: Final = 86_400_000
_TOMBSTONE_DAYS: Final = 7
_REMOVALS_PER_WRITE: Final = 100
_LASTING: Final = ("main", "global")
_UUID: Final = "????????-????-????-????-????????????"
ONE_OFF_RUNS: Final = ("agent:*:cron:*:run:*", f"agent:*:cron:{_UUID}", f"agent:*:hook:{_UUID}", "agent:*:subagent:*")


async def repeat(work: Callable[[], Awaitable[None]], first_s: float, every_s: float) -> None:
    """A fault is logged when it begins, and the work is tried again in its time."""
    await trio.sleep(first_s)
    last_fault = None
    while True:
        try:
            await work()
            last_fault = None
        except Exception as error:
            if str(error) != last_fault:
                log.error(
                    "Upkeep failed, and will be tried again: %s", error, exc_info=not isinstance(error, ClawtrioError)
                )
            last_fault = str(error)
        await trio.sleep(every_s)


async def forget_deleted(own_dir: Path, transcripts: Callable[[], Awaitable[dict[str, str]]]) -> None:
    """Take deleted sessions out of the search index, if anybody has made one."""
    if await on_disk(lambda: any(own_dir.glob("cache/search-*"))):
        from clawtrio.storage.search.index import SearchIndex

        await trio.to_thread.run_sync(SearchIndex(own_dir, await transcripts()).forget_others, abandon_on_cancel=True)


class Upkeep:
    def __init__(self, claims: Claims) -> None:
        self._claims, self._sessions, self._journal = claims, claims.sessions, claims.sessions.journal

    def start(self, nursery: trio.Nursery) -> None:
        for file in self._sessions.files:
            nursery.start_soon(repeat, partial(self._keep_up, file), TICK_S, TICK_S)
        nursery.start_soon(repeat, self._sessions.records.save_spare, SPARE_S, SPARE_S)
        nursery.start_soon(repeat, self.sweep, FIRST_SWEEP_S, SWEEP_S)

    async def _keep_up(self, file: StoreFile, *, is_last: bool = False) -> None:
        await self._journal.checkpoint()
        await file.keep_up(self._journal, partial(self._sessions.note_edit, file.table), is_last=is_last)

    async def finish(self) -> None:
        steps = [partial(self._keep_up, file, is_last=True) for file in self._sessions.files]
        for step in [*steps, partial(self._sessions.records.save_spare)]:
            try:
                await step()
            except ClawtrioError as error:
                log.error("A file is behind the journal, and will catch up at the next start. %s", error)

    async def sweep(self) -> None:
        config, now = self._sessions.config, self._sessions.clock()
        expired = now - int(config.own.outcome_retention_days * DAY_MS)
        for expire, before in ((turns.expire_outcomes, expired), (_expire_tombstones, now - _TOMBSTONE_DAYS * DAY_MS)):
            while await self._journal.write(partial(expire, before=before, limit=_REMOVALS_PER_WRITE)):
                await trio.lowlevel.checkpoint()
        for file in self._sessions.files:
            await self._expire_runs(file.table, expired)
            if config.session.maintenance is not None:
                await self._maintain(file.table, now)
        await forget_deleted(config.own_dir, self._sessions.transcripts)

    async def _expire_runs(self, table: Table, before: int) -> None:
        query = (
            "SELECT key FROM sessions WHERE updated_at BETWEEN 1 AND ? AND store = ? AND agent IS NOT NULL"
            " AND (key GLOB ? OR key GLOB ? OR key GLOB ? OR key GLOB ?)"
        )
        values = (before, table.store, *ONE_OFF_RUNS)

        def remove(db: sqlite3.Connection, key: str) -> Touched:
            if (held := table.get(db, key)) and (row := held.row()) and row.updated_at <= before:
                table.delete(db, key, self._sessions.clock())
                return {key: None}
            return {}

        for (key,) in await self._journal.read(lambda db: db.execute(query, values).fetchall(), slow=True):
            await trio.lowlevel.checkpoint()
            if self._is_idle(table, key):
                await self._sessions.write(key, partial(remove, key=key))

    async def _maintain(self, table: Table, now: int) -> None:
        rules = self._sessions.config.session.maintenance
        assert rules is not None
        before = now - int(rules.prune_after.total_seconds() * 1000)
        doomed = await self._journal.read(
            partial(_beyond, table=table, before=before, most=rules.max_entries), slow=True
        )
        if doomed and rules.mode == "warn":
            log.warning("session.maintenance would remove %d sessions of %s.", len(doomed), table.folder)
            return
        removed = 0
        for key, updated_at in doomed:
            row = await self._sessions.get(key)
            if row and row.updated_at == updated_at and self._is_idle(table, key):
                async with self._claims.claim(key) as claim:
                    await claim.delete()
                removed += 1
        if removed:
            log.info("session.maintenance removed %d sessions of %s, and archived them.", removed, table.folder)

    def _is_idle(self, table: Table, key: str) -> bool:
        return self._sessions.table_for(key) is table and key not in self._sessions.followers


def _expire_tombstones(db: sqlite3.Connection, before: int, limit: int) -> int:
    statement = (
        "DELETE FROM tombstones WHERE rowid IN (SELECT rowid FROM tombstones ORDER BY rowid LIMIT ?) AND stamp < ?"
    )
    return db.execute(statement, (limit, before)).rowcount


def _beyond(db: sqlite3.Connection, table: Table, before: int, most: int) -> list[tuple[str, int]]:
    rows = db.execute(
        "SELECT key, updated_at, instr(member, ?) FROM sessions"
        " WHERE store = ? AND agent IS NOT NULL ORDER BY updated_at",
        (b'\n    "pinnedAt": ', table.store),
    ).fetchall()
    return beyond_limits(rows, before, most)


def beyond_limits(rows: list[tuple[str, int, int]], before: int, most: int) -> list[tuple[str, int]]:
    """The direct chats that are too old or too many, the oldest first. Main and pinned sessions stay."""
    may_go = [
        (key, time)
        for key, time, is_pinned in rows
        if time and not is_pinned and keys.chat_kind(key) == "direct" and keys.name_of(key) not in _LASTING
    ]
    return [(key, time) for place, (key, time) in enumerate(may_go) if time < before or place < len(rows) - most]
