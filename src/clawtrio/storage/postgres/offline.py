"""Reading the database from a command, without joining its nodes. Each function blocks."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import trio

from clawtrio.config.resolved import Config
from clawtrio.storage.postgres import derived, schema, sessions
from clawtrio.storage.postgres.database import Database
from clawtrio.storage.postgres.sessions import Folders
from clawtrio.storage.rows import RowPage, RowQuery, SessionRow
from clawtrio.transcript.usage import UsageTotals, sum_tallies

T = TypeVar("T")


def open_database(config: Config) -> Database:
    assert config.own.database.url
    schema.prepare(database := Database(config.own.database.url))
    return database


def read_rows(config: Config, query: RowQuery) -> RowPage:
    return _run(config, lambda database: sessions.read_page(database, config, query))


def read_row(config: Config, key: str) -> SessionRow | None:
    return _run(config, lambda database: sessions.find_row(database, key))


def busy_sessions(config: Config) -> list[str]:
    return [key for (key,) in _run(config, lambda database: database.ask("SELECT DISTINCT session_key FROM inbox"))]


def usage_by_file(config: Config) -> list[tuple[str, UsageTotals]]:
    async def count(database: Database) -> list[tuple[str, bytes]]:
        return [
            each for store in set(Folders(config).stores.values()) for each in await derived.tallies(database, store)
        ]

    return [(name.rpartition("/")[2], sum_tallies([tally])) for name, tally in _run(config, count)]


def transcript_copy(config: Config, row: SessionRow) -> Path | None:
    """The path of an up-to-date copy of a session's transcript. None if it has none yet."""
    place, root = Folders(config).place(row), config.own_dir / derived.MIRRORS
    path = _run(config, lambda database: derived.mirror(database, root, row, place)) / place.file
    return path if path.exists() else None


def copy_of_all(config: Config) -> Path:
    """A folder with up-to-date copies of all transcripts, for the search index."""
    return _run(config, lambda database: derived.mirror_all(database, config.own_dir / derived.MIRRORS))


def _run(config: Config, work: Callable[[Database], Awaitable[T]]) -> T:
    database = open_database(config)
    try:
        return trio.run(work, database)
    finally:
        database.close()
