"""The rows of one session store, as the journal holds them. Everything here runs in a worker thread."""

from __future__ import annotations

import sqlite3
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

import msgspec

from clawtrio import keys
from clawtrio.config.resolved import Agent, Config
from clawtrio.errors import InvalidRequest
from clawtrio.storage.local.merge import Trail, updated_at
from clawtrio.storage.local.paths import StorePlace, new_transcript_name, transcript_name
from clawtrio.storage.local.turns import encode_checked
from clawtrio.storage.rows import RowChanges, SessionRow, changed, is_session_id, read_row, with_current_names

_NAME_FIELDS: Final = ("sessionId", "displayName", "label", "subject", "groupChannel")
_ROWS_PER_PIECE: Final = 64
"""Any worker thread may come to build the pieces, and malloc keeps room for the largest in each."""
_MAX_DEPTH: Final = 100
_TOO_DEEP: Final = b"\n" + b"  " * (_MAX_DEPTH + 2)


class Held(msgspec.Struct, frozen=True):
    """A member of the store. Its value is a row, unless a hand edit has put something else there."""

    key: str
    value: Any
    trail: Trail
    member: bytes
    is_row: bool

    def row(self) -> SessionRow | None:
        return read_row(self.key, self.value) if self.is_row else None


Touched = dict[str, Held | None]
"""What some keys hold after a write."""


def render(name: str, value: Any) -> bytes:
    """One member of the file's object, indented as it stands there."""
    member = msgspec.json.format(encode_checked({name: value}), indent=2)[2:-2]
    if _TOO_DEEP in member:
        raise InvalidRequest(f"The row of {name} is nested more than {_MAX_DEPTH} levels deep.")
    return member


def parse(member: bytes) -> Any:
    [value] = msgspec.json.decode(b"{%b}" % member).values()
    return with_current_names(value) if isinstance(value, dict) else value


def stored_key(name: str, agent: str) -> str | None:
    """The key that a name in the file stands for, if any."""
    try:
        return keys.canonical_key(name, agent)
    except InvalidRequest:
        return None


def new_row(key: str, folder: Path, fields: RowChanges, now: int) -> dict[str, Any]:
    session_id = fields.get("sessionId") or str(uuid.uuid4())
    start = {"sessionId": session_id, "updatedAt": now, "sessionStartedAt": now}
    row = changed(start, {name: value for name, value in fields.items() if value is not None})
    row.setdefault("sessionFile", str(folder / new_transcript_name(key, session_id)))
    return row


def require_session_id(row: dict[str, Any]) -> None:
    if not is_session_id(row.get("sessionId")):
        raise InvalidRequest("A session id is at most 128 letters, digits, dots, dashes and underscores.")


def searched_text(key: str, row: dict[str, Any]) -> str:
    return "\n".join([key, *(name for field in _NAME_FIELDS if isinstance(name := row.get(field), str))]).casefold()


def agent_for(config: Config, key: str) -> Agent:
    if stored_key(key, config.default_agent) != key:
        raise InvalidRequest(f"{key[: keys.MAX_KEY_CHARS]!r} is not a session key in its stored form.")
    return config.agent(keys.agent_of(key, config.default_agent))


class Table:
    def __init__(self, place: StorePlace) -> None:
        self.store, self.folder, self.agent = place.id, place.path.parent, place.agents[0]

    def register(self, db: sqlite3.Connection) -> None:
        db.execute("INSERT OR IGNORE INTO stores (id) VALUES (?)", (self.store,))

    def get(self, db: sqlite3.Connection, key: str) -> Held | None:
        query = "SELECT trail, member, agent FROM sessions WHERE key = ? AND store = ?"
        if not (found := db.execute(query, (key, self.store)).fetchone()):
            return None
        return Held(key, parse(found[1]), msgspec.json.decode(found[0], type=Trail), found[1], found[2] is not None)

    def put(self, db: sqlite3.Connection, key: str, old: Held | None, value: Any, trail: Trail, member: bytes) -> Held:
        is_row = isinstance(value, dict) and is_session_id(value.get("sessionId"))
        is_row = is_row and stored_key(key, keys.DEFAULT_AGENT) == key
        transcript = transcript_name(self.folder, value) if is_row else None
        columns = (updated_at(value), searched_text(key, value if is_row else {}), msgspec.json.encode(trail), member)
        where = (key, self.store)
        if old is not None and old.is_row != is_row:
            self.forget(db, key)
            old = None
        if old is None:
            db.execute(
                "INSERT INTO sessions (updated_at, names, trail, member, key, store, agent, transcript)"
                " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (*columns, *where, keys.agent_of(key, "") if is_row else None, transcript),
            )
        else:
            db.execute(
                "UPDATE sessions SET updated_at = ?, names = ?, trail = ?, member = ? WHERE key = ? AND store = ?",
                (*columns, *where),
            )
            # Apart, because setting an indexed column costs a page of the log even when its value stays.
            if is_row and transcript != transcript_name(self.folder, old.value):
                db.execute("UPDATE sessions SET transcript = ? WHERE key = ? AND store = ?", (transcript, *where))
        return Held(key, value, trail, member, is_row)

    def forget(self, db: sqlite3.Connection, key: str) -> None:
        db.execute("DELETE FROM sessions WHERE key = ? AND store = ?", (key, self.store))

    def stamp(self, db: sqlite3.Connection) -> int:
        """The time of our last change to the store."""
        found: int = db.execute("SELECT stamp FROM stores WHERE id = ?", (self.store,)).fetchone()[0]
        return found

    def next_stamp(self, db: sqlite3.Connection, now: int) -> int:
        stamp: int = max(now, db.execute("SELECT max(stamp) + 1 FROM stores").fetchone()[0])
        db.execute("UPDATE stores SET stamp = ? WHERE id = ?", (stamp, self.store))
        return stamp

    # Changes of ours

    def update(self, db: sqlite3.Connection, old: Held, row: dict[str, Any], now: int) -> Held:
        return self._write(db, old.key, old, row, old.trail, now)

    def _write(
        self, db: sqlite3.Connection, key: str, old: Held | None, row: dict[str, Any], trail: Trail, now: int
    ) -> Held:
        require_session_id(row)
        before = old.value if old is not None and isinstance(old.value, dict) else {}
        stamp = self.next_stamp(db, now)
        member = render(key, row | {"updatedAt": max(stamp, updated_at(before) + 1)})
        row = parse(member)  # Exactly what a later read will give.
        return self.put(db, key, old, row, trail.after(before, row, stamp), member)

    def create(self, db: sqlite3.Connection, key: str, old: Held | None, fields: RowChanges, now: int) -> Touched:
        """Add a row, or put a new session in the place of `old`."""
        touched: Touched = {}
        if old is not None:
            trail = old.trail
        elif self.has_rows(db):
            stamp = self.stamp(db)
            query = "SELECT key FROM sessions WHERE updated_at <= ? AND store = ? ORDER BY updated_at DESC LIMIT 1"
            newest = db.execute(query, (stamp, self.store)).fetchone()
            touched = self.witness(db, newest[0]) if newest else {}
            trail = Trail(born=self.stamp(db) if touched else self.next_stamp(db, now))
        else:
            trail = Trail()  # Nobody edits an empty store, so whoever edits this one has seen the row.
        row = new_row(key, self.folder, fields, now)
        return touched | {key: self._write(db, key, old, row, trail, now)}

    def witness(self, db: sqlite3.Connection, key: str) -> Touched:
        """Nudge a row of ours, so that the file shows how new it is even when its newest rows are cut out."""
        held = self.get(db, key)
        return {key: self.update(db, held, held.value, 0)} if held and held.is_row and held.trail.changed else {}

    def delete(self, db: sqlite3.Connection, key: str, now: int) -> None:
        self.forget(db, key)
        db.execute("INSERT OR REPLACE INTO tombstones VALUES (?, ?, ?)", (self.store, key, self.next_stamp(db, now)))

    # Reading

    def has_rows(self, db: sqlite3.Connection) -> bool:
        return db.execute("SELECT 1 FROM counts WHERE store = ? AND n > 0", (self.store,)).fetchone() is not None

    def deleted_after(self, db: sqlite3.Connection, key: str, time: int) -> bool:
        query = "SELECT 1 FROM tombstones WHERE store = ? AND key = ? AND stamp > ?"
        return db.execute(query, (self.store, key, time)).fetchone() is not None

    def names_transcript(self, db: sqlite3.Connection, name: str) -> bool:
        query = "SELECT 1 FROM sessions WHERE transcript = ? AND store = ?"
        return db.execute(query, (name, self.store)).fetchone() is not None

    def pieces(self, db: sqlite3.Connection) -> Iterator[bytes]:
        """The whole of `sessions.json`. SQLite joins the rows, and does not need the GIL for it."""
        query = (
            "SELECT max(id), CAST(group_concat(member, ',' || char(10)) AS BLOB)"
            " FROM (SELECT id, member FROM sessions WHERE id > ? AND +store = ? ORDER BY id LIMIT ?)"
        )
        last, lead = 0, b"{\n"
        while (found := db.execute(query, (last, self.store, _ROWS_PER_PIECE)).fetchone())[0]:
            yield lead + found[1]
            last, lead = found[0], b",\n"
        yield b"\n}\n" if last else b"{}\n"
