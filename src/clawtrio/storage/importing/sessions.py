"""One agent's sessions: its store, transcripts and archives."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import msgspec
from msgspec import Struct

from clawtrio.errors import InvalidRequest
from clawtrio.jsontext import decode_json
from clawtrio.storage.importing.database import NEWEST_SCHEMA, Database, unpacked
from clawtrio.storage.importing.transcripts import split_at_reset, write_file, write_transcript
from clawtrio.storage.local import disk
from clawtrio.storage.local.paths import new_transcript_name
from clawtrio.storage.rows import is_session_id

_ARCHIVE_NAME: Final = re.compile(r"([^/\0]+\.jsonl\.(?:reset|deleted)\.[\dT.-]+Z)(?:\.[0-9a-f]{32})?(?:\.zst)?")
_ROUTE: Final = {"channel": "lastChannel", "to": "lastTo", "accountId": "lastAccountId", "threadId": "lastThreadId"}


class Report(Struct, rename="camel"):
    sessions: int = 0
    archives: int = 0
    cron_jobs: int = 0
    notes: list[str] = []


def import_sessions(
    db: Database, old: Path, new: Path, report: Report, on_progress: Callable[[int, int], None]
) -> None:
    """`old` and `new` are sessions directories."""
    if db.schema > NEWEST_SCHEMA:
        raise InvalidRequest(f"{db.path} has schema {db.schema}. The newest that can be imported is {NEWEST_SCHEMA}.")
    nodes = [row for row in db.rows("session_nodes") if row.get("entry_valid") != -1 and row["entry_json"] != "{}"]
    current = {node["current_session_id"] for node in nodes}
    earlier = [row for row in db.rows("session_windows") if row["session_id"] not in current]
    store, count = {}, len(nodes) + len(earlier)
    for done, node in enumerate(nodes):
        on_progress(done, count)
        if is_session_id(node["current_session_id"]):
            store[node["session_key"]] = _import_session(db, node, old, new, report)
        else:
            report.notes.append(f"The session {node['session_key']} is left out: its id cannot be a file's name.")
    for done, window in enumerate(earlier, len(nodes)):
        on_progress(done, count)
        if is_session_id(session_id := window["session_id"]) and next(db.events(session_id, old), None):
            archive = disk.archive_name(new / f"{session_id}.jsonl", "reset", window["updated_at"])
            write_transcript(archive, db.events(session_id, old))
            report.archives += 1
    report.sessions += len(store)
    report.archives += _import_archives(db, old, new, report)
    write_json(new / "sessions.json", store)
    on_progress(count, count)


def write_json(path: Path, value: object) -> None:
    write_file(path, [msgspec.json.format(msgspec.json.encode(value)), b"\n"])


def _import_session(db: Database, node: dict[str, Any], old: Path, new: Path, report: Report) -> dict[str, Any]:
    session_id, row = node["current_session_id"], decode_json(node["entry_json"])
    path = new / new_transcript_name(node["session_key"], session_id)
    row = {"updatedAt": node["updated_at"], **row, **_route(row.get("delivery"))}
    row |= {"sessionId": session_id, "sessionFile": path.name}
    write_transcript(path, db.events(session_id, old))
    earlier_id = f"{session_id}-before-reset"
    if split_at_reset(path, disk.archive_name(new / f"{earlier_id}.jsonl", "reset", node["updated_at"])):
        row["usageFamilySessionIds"] = [earlier_id, *row.get("usageFamilySessionIds", [session_id])]
        report.archives += 1
    if not path.stat().st_size:
        path.unlink()
    return row


def _route(delivery: dict[str, Any] | None) -> dict[str, Any]:
    """Where replies go, which 2026.9 keeps in one object."""
    if not delivery or not (context := delivery.get("context")):
        return {}
    fields = {_ROUTE[name]: value for name, value in context.items() if name in _ROUTE}
    fields |= {name: delivery[name] for name in ("route", "origin") if name in delivery}
    return {**fields, "channel": context.get("channel"), "deliveryContext": context}


def _import_archives(db: Database, old: Path, new: Path, report: Report) -> int:
    """An archive is in the database, in a file, or in both."""
    written = set()

    def write(name: str, data: bytes, is_packed: bool) -> None:
        if not (found := _ARCHIVE_NAME.fullmatch(name)):
            report.notes.append(f"The archive {name} is left out: its name is not understood.")
        elif found[1] not in written:
            write_transcript(new / found[1], unpacked(data) if is_packed else data.split(b"\n"))
            written.add(found[1])

    for row in db.rows("session_transcript_archives"):
        write(row["archive_name"], row["archive_blob"], row["encoding"] == "zstd")
    for file in old.glob("*.zst"):
        write(file.name, file.read_bytes(), True)
    return len(written)
