"""Messages, outcomes, the outbox and records in the journal."""

from __future__ import annotations

import logging
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from clawtrio.envelope import Inbound, Outcome, Outgoing
from clawtrio.errors import InvalidRequest
from clawtrio.jsontext import well_formed
from clawtrio.transcript import lenient_json

log = logging.getLogger("clawtrio.storage")

T = TypeVar("T")


def encode(value: Any) -> bytes:
    try:
        return lenient_json.encode(value)
    except (TypeError, RecursionError) as error:
        raise InvalidRequest(f"This value cannot be stored as JSON: {error}") from error


def encode_checked(value: Any) -> bytes:
    """For values of any type. JSON that does not parse, as `msgspec.Raw` can hold, would later pass for damage."""
    try:
        msgspec.json.decode(data := encode(value))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequest(f"This value cannot be stored as JSON: {error}") from error
    return data


def _read(found: sqlite3.Cursor, kind: type[T]) -> list[T]:
    """SQLite does not notice damage inside a value. One that is unreadable must not hold up the others."""
    values = []
    for (body,) in found:
        try:
            values.append(msgspec.json.decode(body, type=kind))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            log.error("An entry of the journal (%s) is unreadable, and is passed over: %s", kind.__name__, error)
    return values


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
    values = (well_formed(run_id),)
    if ended := _read(db.execute("SELECT body FROM outcomes WHERE run_id = ?", values), Outcome):
        return ended[0]
    return next(iter(_read(db.execute("SELECT body FROM inbox WHERE run_id = ?", values), Inbound)), None)


def pending(db: sqlite3.Connection) -> list[Inbound]:
    return _read(db.execute("SELECT body FROM inbox ORDER BY seq"), Inbound)


def read_reserve(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def only_in_reserve(db: sqlite3.Connection, reserve: bytes) -> list[Outcome]:
    """The outcomes among the lines of a `Reserve` whose messages the journal has as pending."""
    outcomes = []
    for line in reserve.rstrip(b"\0").splitlines():
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            outcome = msgspec.json.decode(line, type=Outcome)
            message = find(db, outcome.run_id)
            # A line can outlast its outcome's time in the journal, after which the run id may be used again.
            if isinstance(message, Inbound) and message.accepted_at <= outcome.ended_at:
                outcomes.append(outcome)
    return outcomes


def latest_outcomes(db: sqlite3.Connection, session_key: str | None, limit: int) -> list[Outcome]:
    where = "" if session_key is None else "WHERE session_key = :key"
    found = db.execute(
        f"SELECT body FROM outcomes {where} ORDER BY seq DESC LIMIT :limit",
        {"key": session_key, "limit": max(limit, 0)},
    )
    return _read(found, Outcome)


def expire_outcomes(db: sqlite3.Connection, before: int, limit: int) -> int:
    """Remove those of the `limit` oldest outcomes that ended before a time, and count them."""
    return db.execute(
        "DELETE FROM outcomes WHERE seq IN (SELECT seq FROM outcomes ORDER BY seq LIMIT ?) AND ended_at < ?",
        (limit, before),
    ).rowcount


def outbox(db: sqlite3.Connection) -> list[Outgoing]:
    return _read(db.execute("SELECT body FROM outbox ORDER BY seq"), Outgoing)


def delivered(db: sqlite3.Connection, outgoing_id: str) -> None:
    db.execute("DELETE FROM outbox WHERE id = ?", (well_formed(outgoing_id),))
