"""Reading sessions without a gateway: no lock, no write, and no Trio."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from clawtrio import keys
from clawtrio.config.resolved import Config
from clawtrio.errors import InvalidRequest, StorageError
from clawtrio.storage.local import disk, edits, guard, schema
from clawtrio.storage.local.listing import read_page
from clawtrio.storage.local.paths import StorePlace, locate, signature_of, store_places
from clawtrio.storage.local.table import Table
from clawtrio.storage.rows import RowPage, RowQuery, SessionRow

if TYPE_CHECKING:
    from clawtrio.storage.local.usage import Progress
    from clawtrio.transcript.tally import Cells


def read_only_rows(config: Config, query: RowQuery) -> RowPage:
    """As `Storage.rows`. Right whether or not a gateway runs, but for an edit that is made while one does."""
    with _rows_of(config) as (db, places):
        return read_page(db, places, config.default_agent, query)


def read_only_row(config: Config, key: str) -> SessionRow | None:
    """The row of a key, in any form that people write."""
    key = keys.canonical_key(key, config.default_agent)
    agent = config.agent(keys.agent_of(key, config.default_agent))
    with _rows_of(config) as (db, places):
        held = next(Table(place) for place in places if agent.id in place.agents).get(db, key)
    return held.row() if held else None


def transcript_path(config: Config, row: SessionRow) -> Path | None:
    """None if the session has no transcript yet."""
    path = locate(config.agent(keys.agent_of(row.key, config.default_agent)).sessions_dir, row)
    return path if path and path.exists() else None


def transcripts_of(config: Config, row: SessionRow) -> dict[str, str]:
    from clawtrio.storage.local.transcripts import of_row

    return of_row(config.agent(keys.agent_of(row.key, config.default_agent)).sessions_dir, row)


def transcripts(config: Config) -> dict[str, str]:
    from clawtrio.storage.local.transcripts import owned, owners_by_folder

    with _rows_of(config) as (db, places):
        return owned(owners_by_folder(db, places, config.default_agent))


def usage_by_file(config: Config, on_progress: Progress) -> dict[str, Cells]:
    from clawtrio.storage.local.usage import by_file

    return by_file(config, on_progress)


def busy_sessions(config: Config) -> list[str]:
    from clawtrio.storage.local.turns import pending

    with read_only_journal(config) as db:
        return list(dict.fromkeys(each.session_key for each in pending(db)))


def refuse_database(config: Config) -> None:
    """Whatever files there are would be from before the database."""
    if config.own.database.url:
        raise InvalidRequest("This reads the state directory's files, but the sessions are kept in PostgreSQL.")


@contextmanager
def _rows_of(config: Config) -> Iterator[tuple[sqlite3.Connection, list[StorePlace]]]:
    """The journal if it knows every `sessions.json` as it is now, and else one in memory that is made from them."""
    refuse_database(config)
    guard.refuse_newer_layout(config)
    places = store_places(config)
    try:
        with closing(_current_journal(config.own_dir / schema.JOURNAL_NAME, places) or _from_files(places)) as db:
            yield db, places
    except (OSError, sqlite3.Error) as error:
        raise disk.refusal(error) from error


def _current_journal(path: Path, places: list[StorePlace]) -> sqlite3.Connection | None:
    with suppress(sqlite3.Error):
        db = _connect_read_only(path)
        is_current = False
        try:
            is_current = schema.check_version(db, path) > 0 and all(_knows(db, place) for place in places)
        finally:
            if not is_current:
                db.close()
        return db if is_current else None
    return None


def _knows(db: sqlite3.Connection, place: StorePlace) -> bool:
    if (signature := signature_of(place.path)) is None:
        return not db.execute("SELECT 1 FROM stores WHERE id = ? AND placed", (place.id,)).fetchone()
    return bool(db.execute("SELECT 1 FROM copies WHERE store = ? AND signature = ?", (place.id, signature)).fetchone())


def _from_files(places: list[StorePlace]) -> sqlite3.Connection:
    db = sqlite3.connect(":memory:")
    db.executescript(schema.TABLES)
    for place in places:
        table = Table(place)
        table.register(db)
        try:
            edit = edits.compare(db, table, edits.split(db, place.path.read_bytes()), while_stopped=True)
        except FileNotFoundError:
            continue
        except edits.Unreadable as fault:
            db.close()
            raise StorageError(f"{place.path} cannot be read ({fault}). Mend it, or start the gateway.") from fault
        edits.take_rows(db, table, edit.differing, edit.seen, 0)
    return db


@contextmanager
def read_only_journal(config: Config) -> Iterator[sqlite3.Connection]:
    """For the readers in `turns` and `records`. As a start would leave it, with the reserve's outcomes taken in."""
    from clawtrio.storage.local import turns

    refuse_database(config)
    path = config.own_dir / schema.JOURNAL_NAME
    try:
        with closing(_connect_read_only(path) if path.exists() else _from_files([])) as db:
            schema.check_version(db, path)
            if outcomes := turns.only_in_reserve(db, turns.read_reserve(config.own_dir / schema.RESERVE_NAME)):
                with closing(sqlite3.connect(":memory:")) as copy:
                    db.backup(copy)
                    turns.settle(copy, outcomes, ())
                    yield copy
            else:
                yield db
    except sqlite3.Error as error:
        raise StorageError(f"{path} cannot be read: {error}. See `clawtrio doctor`.") from error


def _connect_read_only(path: Path) -> sqlite3.Connection:
    # Without a log nobody has the journal open, and SQLite must be told so, or it would make one.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1&mode=ro"
    return sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)
