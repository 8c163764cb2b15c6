"""Reading the database from a command, without joining its nodes. Each function blocks.

They are those of `storage/local/offline.py`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import trio

from clawtrio.config.resolved import Config
from clawtrio.storage.local.usage import Progress
from clawtrio.storage.postgres import derived, schema, sessions
from clawtrio.storage.postgres.database import Database
from clawtrio.storage.postgres.mirror import Mirror
from clawtrio.storage.postgres.sessions import Folders
from clawtrio.storage.rows import RowPage, RowQuery, SessionRow
from clawtrio.transcript.tally import Cells, cells_of
from clawtrio.transcript.usage import sum_tallies

T = TypeVar("T")


def open_database(config: Config) -> Database:
    assert config.own.database.url
    schema.prepare(database := Database(config.own.database.url))
    return database


def read_only_rows(config: Config, query: RowQuery) -> RowPage:
    return _run(config, lambda database: sessions.read_page(database, config, query))


def read_only_row(config: Config, key: str) -> SessionRow | None:
    return _run(config, lambda database: sessions.find_row(database, key))


def busy_sessions(config: Config) -> list[str]:
    return [key for (key,) in _run(config, lambda database: database.ask("SELECT DISTINCT session_key FROM inbox"))]


def usage_by_file(config: Config, on_progress: Progress) -> dict[str, Cells]:
    async def count(database: Database) -> dict[str, Cells]:
        return {
            f"{store}/{name}": cells_of(sum_tallies([tally]))
            for store in set(Folders(config).stores.values())
            for name, tally in await derived.tallies(database, store)
        }

    return _run(config, count)


def transcript_path(config: Config, row: SessionRow) -> Path | None:
    path = transcripts_of(config, row).get(row.session_id)
    return Path(path) if path else None


def transcripts_of(config: Config, row: SessionRow) -> dict[str, str]:
    return _run(config, lambda database: Mirror(database, Folders(config)).of_row(row))


def transcripts(config: Config) -> dict[str, str]:
    return _run(config, lambda database: Mirror(database, Folders(config)).of_all())


def _run(config: Config, work: Callable[[Database], Awaitable[T]]) -> T:
    database = open_database(config)
    try:
        return trio.run(work, database)
    finally:
        database.close()
