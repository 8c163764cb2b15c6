"""The rows of all stores, with those in use kept in memory."""

from __future__ import annotations

import logging
import sqlite3
from collections.abc import Callable
from typing import Final, Literal

from clawtrio import keys
from clawtrio.clock import Clock
from clawtrio.config.resolved import Agent, Config
from clawtrio.storage.local.cache import SizedCache
from clawtrio.storage.local.journal import Journal, Work
from clawtrio.storage.local.paths import store_places
from clawtrio.storage.local.records import JournalRecords
from clawtrio.storage.local.schema import JOURNAL_NAME
from clawtrio.storage.local.store_file import StoreFile
from clawtrio.storage.local.table import Table, Touched, agent_for, stored_key
from clawtrio.storage.local.threads import on_disk
from clawtrio.storage.rows import SessionRow

log = logging.getLogger("clawtrio.storage")

_CACHE_BYTES: Final = 2_000_000
_OVERHEAD_BYTES: Final = 600


class Sessions:
    def __init__(self, config: Config, clock: Clock) -> None:
        self.config, self.clock = config, clock
        self.files = [StoreFile(place, clock) for place in store_places(config)]
        self.journal = Journal(config.own_dir / JOURNAL_NAME, clock, self._load)
        self.records = JournalRecords(self.journal, config.own_dir / "records.spare.jsonl")
        self.followers: dict[str, Callable[[SessionRow | None], None]] = {}
        """For each claimed key, who is told of every change to its row."""
        self.watchers: list[Callable[[str, Literal["patch", "delete"]], None]] = []
        self._tables = {agent: file.table for file in self.files for agent in file.place.agents}
        self._cache: SizedCache[SessionRow | None] = SizedCache(_CACHE_BYTES)
        self._cached_generation = 0

    def _load(self, db: sqlite3.Connection) -> None:
        if not db.execute("SELECT 1 FROM stores").fetchone() and self.records.spare.exists():
            self.records.restore(db)
            log.error(
                "The journal was lost. Sessions and records are back from their copies, "
                "but not the messages and replies that were pending."
            )
        for file in self.files:
            file.load(db)

    def agent_for(self, key: str) -> Agent:
        return agent_for(self.config, key)

    def table_for(self, key: str) -> Table | None:
        return self._tables.get(keys.agent_of(key, self.config.default_agent))

    def table_of(self, agent: Agent) -> Table:
        return self._tables[agent.id]

    def cached(self, key: str) -> SessionRow | None:
        if self._cached_generation != self.journal.generation:
            self._cached_generation = self.journal.generation
            self._cache.clear()
        return self._cache.get(key)

    async def get(self, key: str) -> SessionRow | None:
        if (row := self.cached(key)) or key in self._cache:
            return row
        if stored_key(key, self.config.default_agent) != key or (table := self.table_for(key)) is None:
            return None
        # In line with the writes, so that what it finds cannot be older than what is cached by then.
        return await self.write(key, lambda db: {key: table.get(db, key)})

    async def write(self, key: str, work: Work[Touched]) -> SessionRow | None:
        """Returns the row of `key` as `work` left it."""
        rows: dict[str, SessionRow | None] = {}
        table = self.table_for(key)
        await self.journal.write(work, lambda touched: rows.update(self._remember(table, touched)))
        return rows.get(key)

    async def transcripts(self) -> dict[str, str]:
        from clawtrio.storage.local.transcripts import owned, owners_by_folder

        places, default_agent = [file.place for file in self.files], self.config.default_agent
        folders = await self.journal.read(lambda db: owners_by_folder(db, places, default_agent), slow=True)
        return await on_disk(owned, folders)

    def _remember(self, table: Table | None, touched: Touched) -> dict[str, SessionRow | None]:
        rows = {}
        for key, held in touched.items():
            if self.table_for(key) is table:  # A store may hold keys of an agent that has another store.
                row = rows[key] = held.row() if held else None
                self._cache.put(key, row, _OVERHEAD_BYTES + (2 * len(held.member) if held else len(key)))
                if follower := self.followers.get(key):
                    follower(row)
        return rows

    def note_edit(self, table: Table, touched: Touched) -> None:
        for key, row in self._remember(table, touched).items():
            for watcher in self.watchers:
                try:
                    watcher(key, "patch" if row else "delete")
                except Exception:
                    log.exception("A watcher of the session store failed.")
