"""Reading OpenClaw 2026.9's databases."""

from __future__ import annotations

import hashlib
import io
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Final

import msgspec

from clawtrio.errors import StateLocked, TranscriptError
from clawtrio.jsontext import decode_json
from clawtrio.storage.local.paths import signature_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

NEWEST_SCHEMA: Final = 23


class Database:
    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db, self.path = db, path
        self.tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        self.schema: int = db.execute("PRAGMA user_version").fetchone()[0]

    def rows(self, table: str, rest: str = "", *values: object) -> Iterator[dict[str, Any]]:
        """None of a table that this version does not have. Columns vary between versions too."""
        if table in self.tables:
            found = self._db.execute(f"SELECT * FROM {table} {rest}", values)
            names = [column[0] for column in found.description]
            yield from (dict(zip(names, row, strict=True)) for row in found)

    def events(self, session_id: str, sessions_dir: Path) -> Iterator[bytes]:
        """A transcript's lines, without their newlines."""
        live = "WHERE session_id = ? AND seq > ? ORDER BY seq"
        last = -1
        for cold in self.rows("session_transcript_cold_archives", "WHERE session_id = ?", session_id):
            for row in _cold_events(cold, sessions_dir):
                last = row["seq"]
                yield row["event_json"].encode()
        for row in self.rows("transcript_events", live, session_id, last):
            yield row["event_json"].encode() if row["event_json"] is not None else zstd.decompress(row["event_zstd"])


@contextmanager
def open_copy(path: Path, scratch: Path) -> Iterator[Database]:
    """Even a reader changes the files beside a database in WAL mode, so a copy is opened."""
    files = [path, Path(f"{path}-wal")]
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        before = list(map(signature_of, files))
        for file in filter(Path.exists, files):
            shutil.copyfile(file, Path(folder, file.name))
        if list(map(signature_of, files)) != before:
            raise StateLocked(f"{path} is being written. Stop OpenClaw first.")
        try:
            with closing(sqlite3.connect(Path(folder, path.name))) as db:
                yield Database(db, path)
        except (sqlite3.DatabaseError, zstd.ZstdError, EOFError, msgspec.DecodeError) as error:
            raise TranscriptError(f"{path} is damaged ({error}). Nothing was imported.") from error


def unpacked(data: bytes) -> Iterator[bytes]:
    """The lines of zstd data."""
    with zstd.ZstdFile(io.BytesIO(data)) as file:
        yield from file


def _cold_events(cold: dict[str, Any], sessions_dir: Path) -> list[dict[str, Any]]:
    packed = cold["archive_blob"] or (sessions_dir / "cold" / Path(cold["archive_name"]).name).read_bytes()
    if hashlib.sha256(packed).hexdigest() != cold["archive_sha256"]:
        raise TranscriptError(f"The cold archive {cold['archive_name']} fails its checksum. Nothing was imported.")
    records = (decode_json(line) for line in unpacked(packed) if line.strip())
    return sorted((each["row"] for each in records if each.get("kind") == "event"), key=lambda row: row["seq"])
