"""Messages, outcomes, the outbox and records in the journal."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence
from typing import Any

import msgspec

from clawtrio.envelope import Inbound, Outcome, Outgoing
from clawtrio.errors import InvalidRequest
from clawtrio.jsontext import well_formed
from clawtrio.storage.local.journal import Journal
from clawtrio.transcript import lenient_json


def encode(value: Any) -> bytes:
    try:
        return lenient_json.encode(value)
    except (TypeError, RecursionError) as error:
        raise InvalidRequest(f"This value cannot be stored as JSON: {error}") from error


def accept(db: sqlite3.Connection, message: Inbound) -> Inbound | Outcome | None:
    added = db.execute(
        "INSERT OR IGNORE INTO inbox (run_id, body) SELECT :id, :body"
        " WHERE NOT EXISTS (SELECT 1 FROM outcomes WHERE run_id = :id)",
        {"id": well_formed(message.run_id), "body": encode(message)},
    )
    return None if added.rowcount else find(db, message.run_id)


def replace(db: sqlite3.Connection, message: Inbound) -> None:
    db.execute("UPDATE inbox SET body = ? WHERE run_id = ?", (encode(message), well_formed(message.run_id)))


def settle(db: sqlite3.Connection, outcomes: Sequence[Outcome], outbox: Sequence[Outgoing]) -> None:
    for outcome in outcomes:
        db.execute(
            "INSERT OR IGNORE INTO outcomes (run_id, session_key, ended_at, body) VALUES (?, ?, ?, ?)",
            (well_formed(outcome.run_id), outcome.session_key, outcome.ended_at, encode(outcome)),
        )
    for reply in outbox:
        db.execute("INSERT OR IGNORE INTO outbox (id, body) VALUES (?, ?)", (well_formed(reply.id), encode(reply)))


def find(db: sqlite3.Connection, run_id: str) -> Inbound | Outcome | None:
    if found := db.execute("SELECT body FROM outcomes WHERE run_id = ?", (well_formed(run_id),)).fetchone():
        return msgspec.json.decode(found[0], type=Outcome)
    found = db.execute("SELECT body FROM inbox WHERE run_id = ?", (well_formed(run_id),)).fetchone()
    return msgspec.json.decode(found[0], type=Inbound) if found else None


def pending(db: sqlite3.Connection) -> list[Inbound]:
    return [msgspec.json.decode(body, type=Inbound) for (body,) in db.execute("SELECT body FROM inbox ORDER BY seq")]


def latest_outcomes(db: sqlite3.Connection, session_key: str | None, limit: int) -> list[Outcome]:
    where = "" if session_key is None else "WHERE session_key = :key"
    found = db.execute(
        f"SELECT body FROM outcomes {where} ORDER BY seq DESC LIMIT :limit",
        {"key": session_key, "limit": max(limit, 0)},
    )
    return [msgspec.json.decode(body, type=Outcome) for (body,) in found]


def expire_outcomes(db: sqlite3.Connection, before: int, limit: int) -> int:
    """Remove those of the `limit` oldest outcomes that ended before a time, and count them."""
    return db.execute(
        "DELETE FROM outcomes WHERE seq IN (SELECT seq FROM outcomes ORDER BY seq LIMIT ?) AND ended_at < ?",
        (limit, before),
    ).rowcount


def outbox(db: sqlite3.Connection) -> list[Outgoing]:
    return [msgspec.json.decode(body, type=Outgoing) for (body,) in db.execute("SELECT body FROM outbox ORDER BY seq")]


def delivered(db: sqlite3.Connection, outgoing_id: str) -> None:
    db.execute("DELETE FROM outbox WHERE id = ?", (well_formed(outgoing_id),))


class JournalRecords:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    async def get(self, kind: str, record_id: str) -> Any | None:
        query = "SELECT body FROM records WHERE kind = ? AND id = ?"
        found = await self._journal.read(lambda db: db.execute(query, (kind, well_formed(record_id))).fetchone())
        return msgspec.json.decode(found[0]) if found else None

    async def all(self, kind: str) -> dict[str, Any]:
        query = "SELECT id, body FROM records WHERE kind = ?"
        return await self._journal.read(
            lambda db: {record_id: msgspec.json.decode(body) for record_id, body in db.execute(query, (kind,))}
        )

    async def put(self, kind: str, record_id: str, value: Any) -> None:
        values: tuple[str | bytes, ...] = (kind, well_formed(record_id))
        statement = "DELETE FROM records WHERE kind = ? AND id = ?"
        if value is not None:
            statement, values = "INSERT OR REPLACE INTO records VALUES (?, ?, ?)", (*values, encode(value))
        await self._journal.write(lambda db: db.execute(statement, values).close())
