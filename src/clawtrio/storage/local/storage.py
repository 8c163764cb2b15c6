"""`open_local_storage`, and the `Storage` that it gives."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Literal, TypeVar

import trio

from clawtrio.clock import Clock
from clawtrio.config.resolved import Config
from clawtrio.envelope import Inbound, Outcome, Outgoing
from clawtrio.errors import StorageError
from clawtrio.nursery import open_plain_nursery
from clawtrio.storage.api import Claim, Records, Storage
from clawtrio.storage.local import guard, turns
from clawtrio.storage.local.claims import Claims
from clawtrio.storage.local.listing import read_page
from clawtrio.storage.local.offline import transcript_path
from clawtrio.storage.local.paths import locate
from clawtrio.storage.local.reserve import Reserve
from clawtrio.storage.local.schema import RESERVE_NAME
from clawtrio.storage.local.sessions import Sessions
from clawtrio.storage.local.table import Touched
from clawtrio.storage.local.threads import on_disk
from clawtrio.storage.local.transcript_file import reading
from clawtrio.storage.local.upkeep import Upkeep
from clawtrio.storage.rows import RowChanges, RowPage, RowQuery, SessionRow, changed
from clawtrio.transcript.history import HistoryPage, read_history
from clawtrio.transcript.source import Source
from clawtrio.transcript.texts import BranchPoint, read_tree

if TYPE_CHECKING:
    from clawtrio.transcript.usage import UsageTotals

T = TypeVar("T")


@asynccontextmanager
async def open_local_storage(config: Config, clock: Clock) -> AsyncIterator[Storage]:
    """Take a state directory. Raises `StateLocked` if it is in use."""
    async with AsyncExitStack() as stack:
        stack.callback(os.close, await on_disk(guard.lock_state, config))
        sessions = await on_disk(_open_sessions, config, clock)
        stack.push_async_callback(sessions.journal.close)
        await sessions.journal.write(lambda db: None)  # The first write opens it, and reads the stores.
        reserve = Reserve(config.own_dir / RESERVE_NAME)
        await reserve.empty_into(sessions.journal)
        claims = Claims(sessions)
        upkeep = Upkeep(claims)
        try:
            async with open_plain_nursery() as nursery:
                upkeep.start(nursery)
                yield LocalStorage(claims, reserve)
        finally:
            with trio.CancelScope(shield=True):
                await upkeep.finish()


def _open_sessions(config: Config, clock: Clock) -> Sessions:
    guard.refuse_newer_layout(config)
    return Sessions(config, clock)


class LocalStorage:
    def __init__(self, claims: Claims, reserve: Reserve) -> None:
        self._reserve = reserve
        self._claims, self._sessions, self._journal = claims, claims.sessions, claims.sessions.journal
        self.records: Records = claims.sessions.records

    async def accept(self, message: Inbound) -> Inbound | Outcome | None:
        # The claim that follows must know whether the transcript has changed. Looking now saves it a thread hop.
        transcript = self._claims.idle_transcript(message.session_key)
        known, is_unchanged = await self._journal.write(
            lambda db: (turns.accept(db, message), transcript is not None and transcript.is_unchanged())
        )
        if transcript is not None:
            transcript.verified_at = trio.current_time() if is_unchanged else float("-inf")
        return known

    async def amend(self, message: Inbound) -> None:
        await self._journal.write(lambda db: turns.replace(db, message))

    async def settle(self, outcomes: Sequence[Outcome], outbox: Sequence[Outgoing] = ()) -> None:
        try:
            await self._journal.write(lambda db: turns.settle(db, outcomes, outbox))
        except StorageError:
            await self._reserve.keep(outcomes)
            raise
        self._reserve.release(outcomes)

    async def pending(self) -> list[Inbound]:
        return await self._journal.read(turns.pending)

    async def turn(self, run_id: str) -> Inbound | Outcome | None:
        return await self._journal.read(lambda db: turns.find(db, run_id))

    async def outcomes(self, session_key: str | None, limit: int) -> list[Outcome]:
        return await self._journal.read(lambda db: turns.latest_outcomes(db, session_key, limit))

    async def outbox(self) -> list[Outgoing]:
        return await self._journal.read(turns.outbox)

    async def delivered(self, outgoing_id: str) -> None:
        await self._journal.write(lambda db: turns.delivered(db, outgoing_id))

    def claim(self, key: str, fields: RowChanges | None = None) -> AbstractAsyncContextManager[Claim]:
        return self._claims.claim(key, fields)

    async def row(self, key: str) -> SessionRow | None:
        return await self._sessions.get(key)

    async def rows(self, query: RowQuery) -> RowPage:
        places, default_agent = [file.place for file in self._sessions.files], self._sessions.config.default_agent
        return await self._journal.read(lambda db: read_page(db, places, default_agent, query))

    async def patch(self, key: str, changes: RowChanges) -> SessionRow:
        table, clock = self._sessions.table_of(self._sessions.agent_for(key)), self._sessions.clock

        def write(db: sqlite3.Connection) -> Touched:
            old = table.get(db, key)
            if old is None or not old.is_row:
                return table.create(db, key, old, changes, clock())
            return {key: table.update(db, old, changed(old.value, changes), clock())}

        row = await self._sessions.write(key, write)
        assert row is not None
        return row

    async def history(self, row: SessionRow, limit: int, before: str | None = None) -> HistoryPage:
        return await self.read(row, lambda source: read_history(source, limit, before))

    async def tree(self, row: SessionRow, limit: int) -> list[BranchPoint]:
        return await self.read(row, lambda source: read_tree(source, limit))

    async def usage(self, row: SessionRow) -> UsageTotals:
        from clawtrio.storage.local.usage import CACHE
        from clawtrio.transcript.usage import UsageTotals, read_usage

        config = self._sessions.config

        def total() -> UsageTotals:
            path = transcript_path(config, row)
            return read_usage(path, cache_dir=config.own_dir / CACHE) if path else UsageTotals()

        return await on_disk(total)

    async def usage_by_agent(self) -> dict[str, UsageTotals]:
        from clawtrio.storage.local.usage import by_agent

        return await on_disk(by_agent, self._sessions.config, lambda *_: trio.from_thread.check_cancelled())

    async def transcripts_of(self, row: SessionRow) -> dict[str, str]:
        from clawtrio.storage.local.transcripts import of_row

        return await on_disk(of_row, self._sessions.agent_for(row.key).sessions_dir, row)

    async def transcripts(self) -> dict[str, str]:
        return await self._sessions.transcripts()

    async def read(self, row: SessionRow, reader: Callable[[Source], T]) -> T:
        folder = self._sessions.agent_for(row.key).sessions_dir

        def work() -> T:
            with reading(locate(folder, row)) as source:
                return reader(source)

        return await on_disk(work)

    def watch_rows(self, on_change: Callable[[str, Literal["patch", "delete"]], None]) -> None:
        self._sessions.watchers.append(on_change)
