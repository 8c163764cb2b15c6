"""The records of the layers above, with word to the other nodes when one changes."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from typing import Any, Final

import msgspec
import trio

from clawtrio.errors import StorageError
from clawtrio.jsontext import well_formed
from clawtrio.storage.local.turns import encode_checked
from clawtrio.storage.postgres.database import Away, Rows, Value
from clawtrio.storage.postgres.node import RETRY_S, Node

log = logging.getLogger("clawtrio.cluster")

_MAX_CONFLICTS: Final = 100
_TELL: Final = """
WITH done AS ({} RETURNING 1) SELECT pg_notify('clawtrio', format('record %s %s', $3::int, $1::text)) FROM done
"""
_REMOVE: Final = _TELL.format("DELETE FROM records WHERE kind = $1 AND id = $2")
_UPSERT: Final = "INSERT INTO records VALUES ($1, $2, $4) ON CONFLICT (kind, id) DO UPDATE SET body = $4"
_PUT: Final = _TELL.format(_UPSERT)
_SWAP: Final = _TELL.format(f"{_UPSERT} WHERE records.body = $5")


class PostgresRecords:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._watchers: dict[str, list[Callable[[], Awaitable[None]]]] = {}
        self._stale: set[str] = set()
        self._reloading: set[str] = set()
        self._some_stale = trio.Event()
        node.on("record", self._hear)
        node.on("gap", lambda _: self._mark(*self._watchers))

    async def get(self, kind: str, record_id: str) -> Any | None:
        body = await self._body(kind, record_id)
        return body and msgspec.json.decode(body)

    async def all(self, kind: str) -> dict[str, Any]:
        found = await self._ask("SELECT id, body FROM records WHERE kind = $1", kind)
        return {record_id.decode(): msgspec.json.decode(body) for record_id, body in found}

    async def put(self, kind: str, record_id: str, value: Any) -> None:
        if value is None:
            await self._write(_REMOVE, kind, record_id)
        else:
            await self._write(_PUT, kind, record_id, encode_checked(value))

    async def update(self, kind: str, record_id: str, change: Callable[[Any | None], Any]) -> Any:
        for _ in range(_MAX_CONFLICTS):
            old = await self._body(kind, record_id)
            value = change(old and msgspec.json.decode(old))
            if await self._write(_SWAP, kind, record_id, encode_checked(value), old):
                return value
        raise StorageError(f"Other nodes keep changing the record {kind} {record_id}.")

    def watch(self, kind: str, reload: Callable[[], Awaitable[None]]) -> None:
        self._watchers.setdefault(kind, []).append(reload)

    async def keep_watchers_current(self) -> None:
        while True:
            await self._some_stale.wait()
            kinds = self._reloading = self._stale
            self._stale, self._some_stale = set(), trio.Event()
            for reload in [reload for kind in kinds for reload in self._watchers[kind]]:
                try:
                    await reload()
                except StorageError:
                    self._mark(*kinds)
                    await trio.sleep(RETRY_S)
                except Exception:
                    log.exception("A watcher of records failed.")
            self._reloading = set()

    def _hear(self, news: str) -> None:
        writer, _, kind = news.partition(" ")
        if kind in self._watchers and int(writer) != self._node.term.node_id:
            self._mark(kind)

    def _mark(self, *kinds: str) -> None:
        self._stale.update(kinds)
        self._some_stale.set()

    async def _body(self, kind: str, record_id: str) -> bytes | None:
        query = "SELECT body FROM records WHERE kind = $1 AND id = $2"
        found = await self._ask(query, kind, well_formed(record_id).encode())
        return found[0][0] if found else None

    async def _write(self, statement: str, kind: str, record_id: str, *more: Value) -> Rows:
        done = await self._ask(statement, kind, well_formed(record_id).encode(), self._node.term.node_id, *more)
        if kind in self._reloading:  # What is being read may be from before this write, and would undo it in memory.
            self._mark(kind)
        return done

    async def _ask(self, statement: str, *values: Value) -> Rows:
        """A run needs its records, and must not fail for a restart of the database that its lease outlasts."""
        term = self._node.term
        while True:
            try:
                return await self._node.database.ask(statement, *values)
            except Away:
                await trio.sleep(RETRY_S)
                if term.is_over:
                    raise
