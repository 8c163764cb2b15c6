"""Copies a state directory's sessions into a database, or out of one. The source stays as it is. All of it blocks."""

from __future__ import annotations

import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Final

import msgspec

from clawtrio.config.resolved import Config
from clawtrio.envelope import Inbound, Outgoing
from clawtrio.errors import InvalidRequest, StorageError
from clawtrio.storage.local import disk, guard, offline
from clawtrio.storage.local import schema as journal_schema
from clawtrio.storage.local.paths import transcript_name
from clawtrio.storage.local.table import render
from clawtrio.storage.postgres.database import BlockingConnection as Connection
from clawtrio.storage.postgres.database import DriverError
from clawtrio.storage.postgres.offline import open_database
from clawtrio.storage.postgres.sessions import Folders
from clawtrio.storage.postgres.transcripts import READ_BYTES
from clawtrio.storage.rows import RowQuery, SessionRow, read_row
from clawtrio.transcript.usage import find_transcripts

Progress = Callable[[int, int], None]
"""Told the bytes of transcripts that are done, and how many there are."""

_IN_USE: Final = """
SELECT WHERE EXISTS (SELECT FROM sessions) OR EXISTS (SELECT FROM transcripts) OR EXISTS (SELECT FROM inbox)
    OR EXISTS (SELECT FROM nodes WHERE expires_at > now())
"""


def copy_in(config: Config, local: Config, progress: Progress) -> Counter[str]:
    """From the state directory of `local`, which names no database. It is one transaction."""
    folders, counts = Folders(config), Counter[str]()
    with _locked(local), _transaction(config) as db:
        db.execute("LOCK TABLE nodes")  # No gateway joins meanwhile.
        if db.execute(_IN_USE).rowcount:
            raise InvalidRequest("The database has sessions or a running gateway. Copy only into one without either.")
        rows = [_portable(row, folders) for row in offline.read_only_rows(local, RowQuery()).rows]
        statement = f"SELECT put_row({', '.join(['%s'] * 8)})"
        db.cursor().executemany(statement, [(row.key, *folders.columns(row)) for row in rows])
        counts["sessions"] = len(rows)
        counts.update(_transcripts_in(db, folders, progress))
        with offline.read_only_journal(local) as journal:
            counts.update(_journal_in(db, journal))
        db.execute("ANALYZE sessions, transcripts, chunks, outcomes")  # Or the first plans choose the wrong indexes.
    return counts


def copy_out(config: Config, local: Config, progress: Progress) -> Counter[str]:
    """Into the state directory of `local`, which has no sessions. It is a snapshot, so gateways may be running."""
    folders, counts = Folders(local), Counter[str]()
    journal_path = local.own_dir / journal_schema.JOURNAL_NAME
    with _locked(local), _transaction(config, "ISOLATION LEVEL REPEATABLE READ READ ONLY") as db:
        agents = [local.agent(store) for store in dict.fromkeys(folders.stores.values())]
        for path in (journal_path, *(agent.store_path for agent in agents)):
            if path.exists():
                raise InvalidRequest(f"{path} exists, and nothing is overwritten. Choose another --state-dir.")
        query = "SELECT agent FROM sessions UNION SELECT store FROM transcripts"
        if unknown := {agent for (agent,) in db.execute(query)} - set(local.agent_ids):
            raise InvalidRequest(f"{local.path} lacks agents that have sessions: {', '.join(sorted(unknown))}.")
        counts.update(_transcripts_out(db, local, progress))
        draft = journal_path.with_name("copy.sqlite")
        disk.remove(draft)
        with closing(journal_schema.connect(draft)) as journal:
            counts.update(_journal_out(db, journal))
        for agent in agents:  # These come last, so that a copy which was cut short can be made again.
            sharing = [each for each, store in folders.stores.items() if store == agent.id]
            members = list(_members(db, sharing, agent.sessions_dir))
            disk.put_in_place(
                disk.write_draft(agent.store_path, [b"{\n%b\n}\n" % b",\n".join(members)]), agent.store_path
            )
            counts["sessions"] += len(members)
        disk.put_in_place(draft, journal_path)
    return counts


@contextmanager
def _locked(local: Config) -> Iterator[None]:
    lock = guard.lock_state(local)
    try:
        yield
    finally:
        os.close(lock)


@contextmanager
def _transaction(config: Config, mode: str = "READ WRITE") -> Iterator[Connection]:
    try:
        with open_database(config).connect_blocking() as db, db.transaction():
            db.execute(f"SET TRANSACTION {mode}")
            yield db
    except DriverError as error:
        raise StorageError(f"The copy failed: {error.diag.message_primary or error}") from None


def _portable(row: SessionRow, folders: Folders) -> SessionRow:
    """Of an absolute path, other machines look only at the last part."""
    file = folders.place(row).file
    return read_row(row.key, row.stored | {"sessionFile": file}) if "/" in file else row


def _transcripts_in(db: Connection, folders: Folders, progress: Progress) -> dict[str, int]:
    files = []
    for store in dict.fromkeys(folders.stores.values()):
        if (folder := folders.config.agent(store).sessions_dir).is_dir():
            found = {Path(entry) for entry in find_transcripts(folder) if not entry.is_symlink()}
            named = (folder / name for (name,) in db.execute("SELECT file FROM sessions WHERE store = %s", (store,)))
            found.update(path for path in named if path.is_file() and path.resolve().is_relative_to(folder.resolve()))
            files += [(store, str(path.relative_to(folder)), path) for path in sorted(found)]
    done, total = 0, sum(path.stat().st_size for *_, path in files)
    for store, name, path in files:
        db.execute("INSERT INTO transcripts (store, file) VALUES (%s, %s)", (store, name))
        with path.open("rb") as file:
            while piece := file.read(READ_BYTES):
                db.execute("SELECT append(%s, %s, %s, %b)", (store, name, file.tell() - len(piece), piece))
                progress(done := done + len(piece), total)
    return {"transcripts": len(files), "bytes": done}


def _transcripts_out(db: Connection, local: Config, progress: Progress) -> dict[str, int]:
    files = db.execute("SELECT id, store, file, size FROM transcripts ORDER BY id").fetchall()
    done, total = 0, sum(size for *_, size in files)

    def pieces(its_id: int, size: int) -> Iterator[bytes]:
        nonlocal done
        for offset in range(0, size, READ_BYTES):
            [(piece,)] = db.execute("SELECT read(%s, %s, %s)", (its_id, offset, READ_BYTES), binary=True)
            progress(done := done + len(piece), total)
            yield piece

    for its_id, store, name, size in files:
        folder = local.agent(store).sessions_dir
        if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
            raise InvalidRequest(f"The transcript {name!r} would lie outside {folder}.")
        draft = disk.write_draft(path, pieces(its_id, size))
        if path.exists() and not _begins_with(draft, path):
            disk.remove(draft)
            raise InvalidRequest(f"{path} exists, and nothing is overwritten. Choose another --state-dir.")
        disk.put_in_place(draft, path)
    return {"transcripts": len(files), "bytes": done}


def _begins_with(longer: Path, shorter: Path) -> bool:
    with longer.open("rb") as whole, shorter.open("rb") as start:
        return all(whole.read(len(piece)) == piece for piece in iter(lambda: start.read(READ_BYTES), b""))


def _members(db: Connection, agents: list[str], folder: Path) -> Iterator[bytes]:
    """A row names its transcript by a path on the machine that made it, and is given one that holds here."""
    for key, file, body in db.execute("SELECT key, file, body FROM sessions WHERE agent = ANY (%s)", (agents,)):
        row = read_row(key, msgspec.json.decode(body))
        is_moved = transcript_name(folder, row.stored) != file or Path(row.session_file or "").is_absolute()
        yield render(key, row.stored | {"sessionFile": str(folder / file)} if is_moved else row.stored)


def _journal_in(db: Connection, journal: sqlite3.Connection) -> dict[str, int]:
    def insert(statement: str, rows: list[Any]) -> int:
        db.cursor().executemany(statement, rows)
        return len(rows)

    inbox = journal.execute("SELECT run_id, body FROM inbox ORDER BY seq")
    outbox = journal.execute("SELECT id, body FROM outbox ORDER BY seq")
    return {
        "pending messages": insert(
            "INSERT INTO inbox (run_id, session_key, body) VALUES (%s, %s, %s)",
            [(run_id, msgspec.json.decode(body, type=Inbound).session_key, body) for run_id, body in inbox],
        ),
        "outcomes": insert(
            "INSERT INTO outcomes (run_id, session_key, ended_at, body) VALUES (%s, %s, %s, %s) ON CONFLICT DO NOTHING",
            journal.execute("SELECT run_id, session_key, ended_at, body FROM outcomes ORDER BY seq").fetchall(),
        ),
        "replies to send": insert(
            "INSERT INTO outbox (id, channel, body) VALUES (%s, %s, %s) ON CONFLICT DO NOTHING",
            [(its_id, msgspec.json.decode(body, type=Outgoing).route.channel, body) for its_id, body in outbox],
        ),
        "records": insert(
            "INSERT INTO records VALUES (%s, %s, %s) ON CONFLICT (kind, id) DO UPDATE SET body = excluded.body",
            [
                (kind, its_id.encode(), body)
                for kind, its_id, body in journal.execute("SELECT kind, id, body FROM records")
            ],
        ),
    }


def _journal_out(db: Connection, journal: sqlite3.Connection) -> dict[str, int]:
    def copy(table: str, columns: str) -> int:
        statement = f"INSERT INTO {table} ({columns}) VALUES ({', '.join('?' for _ in columns.split())})"
        return journal.executemany(statement, db.execute(f"SELECT {columns} FROM {table} ORDER BY seq")).rowcount

    records = [(kind, its_id.decode(), body) for kind, its_id, body in db.execute("SELECT kind, id, body FROM records")]
    journal.execute("BEGIN")
    counts = {
        "pending messages": copy("inbox", "run_id, body"),
        "outcomes": copy("outcomes", "run_id, session_key, ended_at, body"),
        "replies to send": copy("outbox", "id, body"),
        "records": journal.executemany("INSERT INTO records VALUES (?, ?, ?)", records).rowcount,
    }
    disk.commit(journal)
    return counts
