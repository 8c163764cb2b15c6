"""The records of the layers above, with word to the other nodes when one changes."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Final

import msgspec
import trio

from clawtrio.errors import StorageError
from clawtrio.jsontext import well_formed
from clawtrio.storage.local.turns import encode_checked
from clawtrio.storage.postgres.database import Away, Rows
from clawtrio.storage.postgres.node import RETRY_S, LeaseLost, Node

log = logging.getLogger("clawtrio.cluster")

_MAX_CONFLICTS: Final = 100
_PUT: Final = "SELECT WHERE put_record($1, $2, $3, $4, $5, false, NULL)"
_CREATE: Final = "SELECT WHERE put_record($1, $2, $3, $4, $5, true, NULL)"
_REPLACE: Final = """
UPDATE records SET body = $4, stamp = $5
WHERE kind = $2 AND id = $3 AND (body = $6 OR stamp = $5) AND fence($1) IS NOT NULL RETURNING true
"""


class PostgresRecords:
    def __init__(self, node: Node) -> None:
        self._node, self._ask = node, node.database.ask
        self._watchers: dict[str, list[Callable[[], Awaitable[None]]]] = {}
        self._stale: set[str] = set()
        self._reloading: set[str] = set()
        self._reloads: Counter[str] = Counter()
        self._some_stale = trio.Event()
        node.on("record", self._hear)
        for topic in ("gap", "nodes"):  # A node can be lost between a write and its word of it.
            node.on(topic, lambda _: self._mark(*self._watchers))

    async def get(self, kind: str, record_id: str) -> Any | None:
        body = await self._body(kind, record_id)
        return body and msgspec.json.decode(body)

    async def all(self, kind: str) -> dict[str, Any]:
        found = await self._patiently(partial(self._ask, "SELECT id, body FROM records WHERE kind = $1", kind))
        return {record_id.decode(): msgspec.json.decode(body) for record_id, body in found}

    async def put(self, kind: str, record_id: str, value: Any) -> None:
        await self._write(_PUT, kind, record_id, None if value is None else encode_checked(value))

    async def update(self, kind: str, record_id: str, change: Callable[[Any | None], Any]) -> Any:
        for _ in range(_MAX_CONFLICTS):
            old = await self._body(kind, record_id)
            value = change(old and msgspec.json.decode(old))
            statement, expected = (_CREATE, ()) if old is None else (_REPLACE, (old,))
            if await self._write(statement, kind, record_id, encode_checked(value), *expected):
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
            self._reloads.update(kinds)

    def _hear(self, news: str) -> None:
        writer, _, kind = news.partition(" ")
        if kind in self._watchers and int(writer) != self._node.term.node_id:
            self._mark(kind)

    def _mark(self, *kinds: str) -> None:
        self._stale.update(kinds)
        self._some_stale.set()

    async def _body(self, kind: str, record_id: str) -> bytes | None:
        query = "SELECT body FROM records WHERE kind = $1 AND id = $2"
        found = await self._patiently(partial(self._ask, query, kind, well_formed(record_id).encode()))
        return found[0][0] if found else None

    async def _write(self, statement: str, kind: str, record_id: str, body: bytes | None, *expected: bytes) -> bool:
        """It is fenced: a node that wakes from a freeze must not put back the old state of a job or a channel."""
        values = (kind, well_formed(record_id).encode(), body, os.urandom(8), *expected)
        term, reloads = self._node.term, self._reloads[kind]
        done = await self._patiently(partial(term.attempt, statement, *values))
        if done:
            with suppress(LeaseLost, StorageError):
                await term.ask("SELECT announce($1)", f"record {term.node_id} {kind}")
        # Of a write and a reload that overlap, the one that ends last stays in memory, and it may have the older value.
        if kind in self._reloading or self._reloads[kind] != reloads:
            self._mark(kind)
        return bool(done)

    async def _patiently(self, attempt: Callable[[], Awaitable[Rows]]) -> Rows:
        """A run needs its records, and must not fail for a restart of the database that its lease outlasts."""
        term = self._node.term
        while True:
            try:
                return await attempt()
            except Away:
                await trio.sleep(RETRY_S)
                if term.is_over:
                    raise
