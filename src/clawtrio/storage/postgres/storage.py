"""`open_postgres_storage`, and the `Storage` that it gives."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Literal, TypeVar

import msgspec
import trio

from clawtrio.clock import Clock
from clawtrio.config.resolved import Config
from clawtrio.envelope import Inbound, Outcome, Outgoing
from clawtrio.errors import ConfigError, InvalidRequest
from clawtrio.nursery import open_plain_nursery
from clawtrio.storage.api import Claim
from clawtrio.storage.local import guard
from clawtrio.storage.local.threads import on_disk
from clawtrio.storage.local.turns import encode
from clawtrio.storage.local.upkeep import FIRST_SWEEP_S, SWEEP_S, repeat
from clawtrio.storage.postgres import derived, schema, sessions, transcripts, turns, upkeep
from clawtrio.storage.postgres.claims import Claims
from clawtrio.storage.postgres.database import Database, Value
from clawtrio.storage.postgres.mirror import Mirror
from clawtrio.storage.postgres.node import Node
from clawtrio.storage.postgres.records import PostgresRecords
from clawtrio.storage.rows import RowChanges, RowPage, RowQuery, SessionRow
from clawtrio.transcript.history import HistoryPage, read_history
from clawtrio.transcript.source import Source
from clawtrio.transcript.texts import BranchPoint, read_tree
from clawtrio.transcript.usage import UsageTotals

T = TypeVar("T")


@asynccontextmanager
async def open_postgres_storage(config: Config, clock: Clock) -> AsyncIterator[PostgresStorage]:
    """Join the database's nodes. The state directory, which now holds only caches, is still one process's alone."""
    assert config.own.database.url
    database = Database(config.own.database.url)
    async with AsyncExitStack() as stack:
        stack.callback(os.close, await on_disk(guard.lock_state, config))
        stack.callback(database.close)
        channel = await trio.to_thread.run_sync(schema.prepare, database)
        await _refuse_to_forget(database, config)
        node = Node(database, channel, config.own.database.lease_seconds)
        storage = PostgresStorage(node, await on_disk(sessions.Folders, config), clock)
        await node.join()
        stack.push_async_callback(node.leave)
        async with open_plain_nursery() as nursery:
            await nursery.start(node.stay)
            nursery.start_soon(storage.leases.release_unused)
            nursery.start_soon(storage.records.keep_watchers_current)
            nursery.start_soon(repeat, storage.sweep, FIRST_SWEEP_S, SWEEP_S)
            yield storage


async def _refuse_to_forget(database: Database, config: Config) -> None:
    """An empty database beside a used state directory would look as if every conversation had been forgotten."""
    if not await database.ask("(SELECT FROM sessions LIMIT 1) UNION ALL (SELECT FROM transcripts LIMIT 1)"):
        for path in {agent.store_path for agent in config.agents_by_id.values()}:
            if await on_disk(path.is_file) and b"sessionId" in await on_disk(path.read_bytes):
                raise ConfigError(
                    f"The database is empty, but {path} has sessions. "
                    "Run `clawtrio storage copy in` to keep them, or move that file away to begin anew."
                )


class PostgresStorage:
    """What writes a session takes its lease, and raises `Unavailable` if another node has it."""

    def __init__(self, node: Node, folders: sessions.Folders, clock: Clock) -> None:
        self.node, self.records = node, PostgresRecords(node)
        self._database, self._folders, self._config = node.database, folders, folders.config
        self._claims = Claims(node, folders, clock, int(self._config.own.context_cache_mb * 2**20))
        self._mirror = Mirror(node.database, folders)
        self.leases = self._claims.leases
        self.sweep = partial(upkeep.sweep, node, self._claims, self._mirror)

    async def accept(self, message: Inbound) -> Inbound | Outcome | None:
        with self.leases.pinned(message.session_key):
            answer = await self.leases.take(message.session_key, message, collect=False)
        if answer.is_archived:
            raise InvalidRequest(f"The session {message.session_key} is archived.")
        return answer.known

    async def amend(self, message: Inbound) -> None:
        statement = "UPDATE inbox SET body = $3 WHERE run_id = $2 AND fence($1) IS NOT NULL"
        await self.node.term.insist(statement, message.run_id, encode(message))

    async def settle(self, outcomes: Sequence[Outcome], outbox: Sequence[Outgoing] = ()) -> None:
        if outcomes:
            await self.node.term.insist("SELECT fence($1), settle($2, $3)", *turns.endings(outcomes, outbox))
        else:
            await self.node.term.attempt("SELECT fence($1), settle($2, $3)", *turns.endings((), outbox))

    async def pending(self) -> list[Inbound]:
        return await self._values(Inbound, "SELECT body FROM inbox ORDER BY seq")

    async def outcomes_of(self, run_ids: Sequence[str]) -> list[Outcome]:
        query = "SELECT body FROM json_array_elements_text($1) JOIN outcomes ON run_id = value ORDER BY seq"
        return await self._values(Outcome, query, encode(run_ids).decode())

    async def unattended(self, limit: int) -> list[str]:
        """Sessions of this node's agents that have messages and whose lease is free, the longest waiting first."""
        query = """
            SELECT session_key FROM inbox WHERE NOT EXISTS (SELECT FROM leases WHERE name = session_key)
            GROUP BY session_key
            HAVING session_key NOT LIKE 'agent:%' OR split_part(session_key, ':', 2) = ANY (string_to_array($2, ' '))
            ORDER BY min(seq) LIMIT $1
        """
        return [key for (key,) in await self._database.ask(query, limit, " ".join(self._config.agent_ids))]

    async def held_with_messages(self) -> list[str]:
        query = "SELECT name FROM leases WHERE node = $1 AND EXISTS (SELECT FROM inbox WHERE session_key = name)"
        return [key for (key,) in await self.node.term.attempt(query)]

    async def turn(self, run_id: str) -> Inbound | Outcome | None:
        query = """
            SELECT true, body FROM outcomes WHERE run_id = $1 UNION ALL SELECT false, body FROM inbox WHERE run_id = $1
        """
        for has_ended, body in await self._database.ask(query, run_id):
            return msgspec.json.decode(body, type=Outcome) if has_ended else msgspec.json.decode(body, type=Inbound)
        return None

    async def outcomes(self, session_key: str | None, limit: int) -> list[Outcome]:
        where, values = ("", ()) if session_key is None else ("WHERE session_key = $2", (session_key,))
        query = f"SELECT body FROM outcomes {where} ORDER BY seq DESC LIMIT $1"
        return await self._values(Outcome, query, max(limit, 0), *values)

    async def outbox(self, channel: str | None = None) -> list[Outgoing]:
        query = "SELECT body FROM outbox WHERE channel = coalesce($1, channel) ORDER BY seq"
        return await self._values(Outgoing, query, channel)

    async def delivered(self, outgoing_id: str) -> None:
        await self.node.term.ask("DELETE FROM outbox WHERE id = $1", outgoing_id)

    async def _values(self, kind: type[T], query: str, *values: Value) -> list[T]:
        return [msgspec.json.decode(body, type=kind) for (body,) in await self._database.ask(query, *values)]

    def claim(self, key: str, fields: RowChanges | None = None) -> AbstractAsyncContextManager[Claim]:
        return self._claims.claim(key, fields)

    async def row(self, key: str) -> SessionRow | None:
        if lease := self.leases.get(key):
            return lease.row
        try:
            self._folders.agent(key)
        except InvalidRequest:
            return None
        return await sessions.find_row(self._database, key)

    async def rows(self, query: RowQuery) -> RowPage:
        return await sessions.read_page(self._database, self._config, query)

    async def patch(self, key: str, changes: RowChanges) -> SessionRow:
        return await self._claims.patch(key, changes)

    async def history(self, row: SessionRow, limit: int, before: str | None = None) -> HistoryPage:
        return await self.read(row, lambda source: read_history(source, limit, before))

    async def tree(self, row: SessionRow, limit: int) -> list[BranchPoint]:
        return await self.read(row, lambda source: read_tree(source, limit))

    async def read(self, row: SessionRow, reader: Callable[[Source], T]) -> T:
        stored = await transcripts.find(self._database.ask, self._folders.place(row))
        return await transcripts.read(self._database.ask, stored, reader)

    async def transcripts_of(self, row: SessionRow) -> dict[str, str]:
        return await self._mirror.of_row(row)

    async def transcripts(self) -> dict[str, str]:
        return await self._mirror.of_all()

    async def usage(self, row: SessionRow) -> UsageTotals:
        return await derived.usage(self._database, *self._folders.place(row))

    async def usage_by_agent(self) -> dict[str, UsageTotals]:
        stores = dict.fromkeys(self._folders.stores.values())
        return {store: await derived.usage(self._database, store) for store in stores}

    def watch_rows(self, on_change: Callable[[str, Literal["patch", "delete"]], None]) -> None:
        """There is no file to edit, and the nodes tell each other of their own changes."""
