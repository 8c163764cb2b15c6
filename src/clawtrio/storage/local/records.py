"""The records of the layers above, and the spare copy by which they outlive the journal."""

from __future__ import annotations

import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from clawtrio.jsontext import well_formed
from clawtrio.storage.local import disk
from clawtrio.storage.local.journal import Journal
from clawtrio.storage.local.turns import encode, encode_checked


class JournalRecords:
    def __init__(self, journal: Journal, spare: Path) -> None:
        self._journal, self.spare = journal, spare
        self._is_spare_behind = True

    async def get(self, kind: str, record_id: str) -> Any | None:
        def read(db: sqlite3.Connection) -> Any | None:
            query = "SELECT body FROM records WHERE kind = ? AND id = ?"
            found = db.execute(query, (kind, well_formed(record_id))).fetchone()
            return msgspec.json.decode(found[0]) if found else None

        return await self._journal.read(read)

    async def all(self, kind: str) -> dict[str, Any]:
        query = "SELECT id, body FROM records WHERE kind = ?"
        return await self._journal.read(
            lambda db: {record_id: msgspec.json.decode(body) for record_id, body in db.execute(query, (kind,))}
        )

    async def put(self, kind: str, record_id: str, value: Any) -> None:
        values: tuple[str | bytes, ...] = (kind, well_formed(record_id))
        statement = "DELETE FROM records WHERE kind = ? AND id = ?"
        if value is not None:
            statement, values = "INSERT OR REPLACE INTO records VALUES (?, ?, ?)", (*values, encode_checked(value))
        await self._journal.write(lambda db: db.execute(statement, values).close())
        self._is_spare_behind = True

    async def update(self, kind: str, record_id: str, change: Callable[[Any | None], Any]) -> Any:
        values = (kind, well_formed(record_id))

        def write(db: sqlite3.Connection) -> Any:
            found = db.execute("SELECT body FROM records WHERE kind = ? AND id = ?", values).fetchone()
            value = change(msgspec.json.decode(found[0]) if found else None)
            db.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", (*values, encode_checked(value)))
            return value

        value = await self._journal.write(write)
        self._is_spare_behind = True
        return value

    def watch(self, kind: str, reload: Callable[[], Awaitable[None]]) -> None:
        """There is no other node."""

    async def save_spare(self) -> None:
        if self._is_spare_behind:
            self._is_spare_behind = False
            try:
                await self._journal.read(self._write_spare, slow=True)
            except BaseException:
                self._is_spare_behind = True
                raise

    def _write_spare(self, db: sqlite3.Connection) -> None:
        found = db.execute("SELECT kind, id, body FROM records")
        lines = (encode([kind, record_id, msgspec.Raw(body)]) + b"\n" for kind, record_id, body in found)
        disk.put_in_place(disk.write_draft(self.spare, lines), self.spare)

    def restore(self, db: sqlite3.Connection) -> None:
        for line in self.spare.read_bytes().splitlines():
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                kind, record_id, body = msgspec.json.decode(line, type=tuple[str, str, msgspec.Raw])
                db.execute("INSERT OR IGNORE INTO records VALUES (?, ?, ?)", (kind, record_id, bytes(body)))
