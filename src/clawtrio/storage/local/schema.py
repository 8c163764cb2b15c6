"""The tables of `journal.sqlite`, and how it is opened."""

from __future__ import annotations

import os
import sqlite3
from pathlib import Path
from typing import Final

import msgspec

from clawtrio.errors import StorageError
from clawtrio.storage.local import disk

JOURNAL_NAME: Final = "journal.sqlite"
RESERVE_NAME: Final = "outcomes.reserve"
VERSION: Final = 1

TABLES: Final = """
CREATE TABLE inbox (seq INTEGER PRIMARY KEY, run_id TEXT NOT NULL UNIQUE, body BLOB NOT NULL);
CREATE TABLE outcomes (
    seq INTEGER PRIMARY KEY, run_id TEXT NOT NULL UNIQUE, session_key TEXT NOT NULL, ended_at INTEGER NOT NULL,
    body BLOB NOT NULL
);
CREATE INDEX outcomes_by_session ON outcomes (session_key);
CREATE TRIGGER settled AFTER INSERT ON outcomes BEGIN DELETE FROM inbox WHERE run_id = NEW.run_id; END;
CREATE TABLE outbox (seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, body BLOB NOT NULL);
CREATE TABLE records (kind TEXT NOT NULL, id TEXT NOT NULL, body BLOB NOT NULL, PRIMARY KEY (kind, id));

-- One for each sessions.json. `stamp` is the time of our last change to it, and `placed` says that the file was there.
CREATE TABLE stores (id INTEGER PRIMARY KEY, stamp INTEGER NOT NULL DEFAULT 0, placed INTEGER NOT NULL DEFAULT 0);
-- Versions of the file that we wrote or merged. Each holds every change of ours up to its `stamp`.
CREATE TABLE copies (seq INTEGER PRIMARY KEY, store INTEGER NOT NULL, stamp INTEGER NOT NULL, signature TEXT NOT NULL);
CREATE INDEX copies_by_store ON copies (store);
-- `member` is the row as it stands in the file, key and all. `agent` is NULL if it is no session's row.
CREATE TABLE sessions (
    id INTEGER PRIMARY KEY, store INTEGER NOT NULL, key TEXT NOT NULL, agent TEXT, updated_at INTEGER NOT NULL,
    transcript TEXT, names TEXT NOT NULL, trail BLOB NOT NULL, member BLOB NOT NULL, UNIQUE (key, store)
);
CREATE INDEX sessions_by_time ON sessions (updated_at, store, agent);
CREATE INDEX sessions_by_key ON sessions (key COLLATE NOCASE);
CREATE INDEX sessions_by_transcript ON sessions (transcript);
CREATE TABLE tombstones (store INTEGER NOT NULL, key TEXT NOT NULL, stamp INTEGER NOT NULL, PRIMARY KEY (store, key));

CREATE TABLE counts (store INTEGER NOT NULL, agent TEXT NOT NULL, n INTEGER NOT NULL, PRIMARY KEY (store, agent));
CREATE TRIGGER counted AFTER INSERT ON sessions WHEN NEW.agent IS NOT NULL BEGIN
    INSERT INTO counts VALUES (NEW.store, NEW.agent, 1) ON CONFLICT (store, agent) DO UPDATE SET n = n + 1;
END;
CREATE TRIGGER uncounted AFTER DELETE ON sessions BEGIN
    UPDATE counts SET n = n - 1 WHERE store = OLD.store AND agent = OLD.agent;
END;
"""


class JournalGone(OSError):
    """The file that is open is no longer the one at the journal's path."""


def connect(path: Path) -> sqlite3.Connection:
    """Open the journal, or make an empty one."""
    if not path.exists():
        disk.make_folder(path.parent)
        os.close(disk.open_private(path, os.O_WRONLY))  # SQLite gives its other files the mode of this one.
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        version = check_version(db, path)
        # Checkpoints are made in the background. The automatic one only lets the log start over under constant load.
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA cache_size = -1024;"
            "PRAGMA wal_autocheckpoint = 4000; PRAGMA journal_size_limit = 20000000;"
        )
        if version == 0:
            db.executescript(f"BEGIN; {TABLES} PRAGMA user_version = {VERSION}; COMMIT;")
            disk.sync_folder(path.parent)
    except BaseException:
        db.close()
        raise
    return db


def check_version(db: sqlite3.Connection, path: Path) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > VERSION:
        raise StorageError(
            f"{path} was written by a newer clawtrio (schema {version}, not {VERSION}). Upgrade this one."
        )
    return version


def is_damage(error: BaseException | None) -> bool:
    if isinstance(error, JournalGone | msgspec.DecodeError | UnicodeDecodeError):  # Nothing but JSON is ever stored.
        return True
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
