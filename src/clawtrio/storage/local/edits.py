"""Taking a `sessions.json` that somebody else wrote into the journal. Everything here runs in a worker thread."""

from __future__ import annotations

import codecs
import logging
import re
import sqlite3
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Final

import msgspec

from clawtrio.errors import InvalidRequest
from clawtrio.jsontext import decode_json
from clawtrio.storage.local.merge import Trail, merge_row, updated_at
from clawtrio.storage.local.table import Held, Table, Touched, parse, render, stored_key
from clawtrio.storage.rows import is_session_id

log = logging.getLogger("clawtrio.storage")

# SQLite splits the file, because it does so without the GIL.
_SPLIT: Final = """
SELECT CAST(key AS BLOB), CAST(
    CASE WHEN type IN ('object', 'array') THEN value WHEN type IN ('true', 'false', 'null') THEN type
    ELSE json_quote(value) END AS BLOB)
FROM json_each(CAST(? AS TEXT))
"""


class Unreadable(Exception):
    """The file is not a session store. The message says why."""


class Edit(msgspec.Struct):
    """How a file differs from the journal."""

    stamp: int
    """The store's, when they were compared."""
    size: int = 0
    """How many members the file has."""
    differing: list[tuple[str, bytes]] = []
    missing: list[str] = []
    seen: int = 0
    """The editor's copy held our changes up to this time, at the least."""
    witness: str | None = None
    """The row that shows it."""


def split(db: sqlite3.Connection, data: bytes) -> Iterator[tuple[str, Any]]:
    """The members of a store. Raises `Unreadable` if it is not a JSON object."""
    data = data.removeprefix(codecs.BOM_UTF8)
    if not re.match(rb"\s*\{", data):
        raise Unreadable("it is not a JSON object")
    try:
        for name, value in db.execute(_SPLIT, (data,)):
            yield name.decode(errors="replace"), decode_json(value)
    except (sqlite3.OperationalError, msgspec.DecodeError) as error:
        if isinstance(error, sqlite3.Error) and error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
            raise
        raise Unreadable(_fault_in(data) or str(error)) from error
    db.execute(_SPLIT, (b"{}",))  # The statement is cached, and would keep its copy of the file.


def _fault_in(data: bytes) -> str | None:
    try:
        decode_json(data, msgspec.json.Decoder(msgspec.Raw))
    except msgspec.DecodeError as error:
        line = data.count(b"\n", 0, int(at[1]) if (at := re.search(r"byte (\d+)", str(error))) else len(data)) + 1
        return f"line {line}: {error}"
    return None


def salvage(data: bytes) -> Iterator[tuple[str, Any]]:
    """The rows that are still whole in a file that does not parse."""
    import json

    text, decoder = data.decode(errors="replace"), json.JSONDecoder()
    for start in re.finditer(r'("(?:agent:[^"\n]*|global|unknown)")\s*:\s*(?=\{)', text):
        with suppress(ValueError, RecursionError, msgspec.DecodeError, InvalidRequest):
            # A slice, because each failure would otherwise count the lines of the whole file.
            row, _ = decoder.raw_decode(text[start.end() : start.end() + 2**17])
            if "sessionId" in row:
                render(name := decode_json(start[1]), row)  # It refuses what cannot be stored.
                yield name, row


def compare(db: sqlite3.Connection, table: Table, members: Iterable[tuple[str, Any]], *, while_stopped: bool) -> Edit:
    edit, present, differing = Edit(table.stamp(db)), set[str](), dict[str, bytes]()
    query = "SELECT updated_at, trail, member FROM sessions WHERE key = ? AND store = ?"
    for key, name, value in _with_keys(table, members, present):
        try:
            member = render(name, value)
        except InvalidRequest as error:
            raise Unreadable(str(error)) from error
        ours = db.execute(query, (key, table.store)).fetchone()
        if ours is None or ours[2] != member or key in differing:
            differing[key] = member
        if ours is not None:
            time, trail = updated_at(value), msgspec.json.decode(ours[1], type=Trail)
            # A later time than ours was set by the editor. That tells nothing, unless we could not get ahead of it.
            is_latest = time == ours[0] or (time > ours[0] and while_stopped)
            shown = trail.changed if is_latest else time if trail.first <= time <= trail.changed else 0
            if shown > edit.seen:
                edit.seen, edit.witness = shown, key
    held = db.execute("SELECT key FROM sessions WHERE +store = ?", (table.store,))
    edit.missing = [key for (key,) in held if key not in present]
    edit.size, edit.differing = len(present), list(differing.items())
    return edit


def _with_keys(table: Table, members: Iterable[tuple[str, Any]], taken: set[str]) -> Iterator[tuple[str, str, Any]]:
    """A name such as `Main` stands for its stored form, unless the file has that too."""
    loose = {}
    for name, value in members:
        if stored_key(name, table.agent) in (name, None) or not isinstance(value, dict):
            taken.add(name)
            yield name, name, value
        else:
            loose[name] = value
    for name, value in loose.items():
        key = stored_key(name, table.agent)
        taken.add(key := name if key is None or key in taken else key)
        yield key, name, value


class Merged(msgspec.Struct):
    touched: Touched = {}
    overruled: list[str] = []
    """The keys for which the journal now differs from the file."""


def take_rows(db: sqlite3.Connection, table: Table, rows: Sequence[tuple[str, bytes]], seen: int, now: int) -> Merged:
    merged = Merged()
    for key, member in rows:
        edited = value = parse(member)
        old = table.get(db, key)
        trail = old.trail if old else Trail()
        if (time := updated_at(edited)) and table.deleted_after(db, key, max(seen, time)):
            merged.overruled.append(key)
            continue
        if isinstance(edited, dict):
            value = _with_usable_id(key, edited, old)
            if old and old.is_row:
                value = merge_row(old.value, trail, value, seen)
            if not is_session_id(value.get("sessionId")):
                stamp = table.next_stamp(db, now)
                named = value | {"sessionId": str(uuid.uuid4()), "updatedAt": max(stamp, updated_at(value) + 1)}
                value, trail = named, trail.after(value, named, stamp)
        if value != edited:
            merged.overruled.append(key)
            member = render(key, value)
        if old is None or old.member != member:
            held = table.put(db, key, old, value, trail, member)
            if old is None or old.value != value:
                merged.touched[key] = held
    return merged


def _with_usable_id(key: str, row: dict[str, Any], old: Held | None) -> dict[str, Any]:
    """A slip in a session id must not cost the conversation. An id that was blanked on purpose stays so."""
    written = row.get("sessionId")
    if not written or is_session_id(written):
        return row
    if is_session_id(trimmed := str(written).strip()):
        return row | {"sessionId": trimmed}
    log.warning("The sessionId of %s cannot be part of a file name, so it is not used: %.200r", key, written)
    return row | {"sessionId": old.value["sessionId"]} if old and old.is_row else row


def drop_rows(db: sqlite3.Connection, table: Table, missing: Sequence[str], seen: int) -> Merged:
    merged = Merged()
    for key in missing:
        if (held := table.get(db, key)) and held.trail.born > seen:
            merged.overruled.append(key)
        elif held:
            table.forget(db, key)
            merged.touched[key] = None
    return merged


def show_kept_rows(db: sqlite3.Connection, table: Table, kept: Sequence[str], witness: str | None) -> Touched:
    """Make sure that rows which were kept as unseen can be deleted from the next copy."""
    if witness and (touched := table.witness(db, witness)):
        return touched
    for key in kept:
        if held := table.get(db, key):
            table.put(db, key, held, held.value, msgspec.structs.replace(held.trail, born=0), held.member)
    return {}
