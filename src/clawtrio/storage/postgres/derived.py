"""What is worked out from transcripts, and catches up with them when it is asked for: token totals, and files."""

from __future__ import annotations

import hashlib
import os
from functools import partial
from pathlib import Path
from typing import Final

import trio

from clawtrio.storage.local import disk
from clawtrio.storage.local.threads import on_disk
from clawtrio.storage.local.turns import encode
from clawtrio.storage.postgres import transcripts
from clawtrio.storage.postgres.database import Database
from clawtrio.storage.postgres.sessions import Place
from clawtrio.storage.postgres.transcripts import READ_BYTES, Stored
from clawtrio.storage.rows import SessionRow, is_session_id
from clawtrio.transcript.source import Source
from clawtrio.transcript.usage import UsageTotals, extend_tally, is_transcript_name, sum_tallies

_PAGE: Final = 500
_TALLIES: Final = "SELECT id, size, file, tallied, tally FROM transcripts WHERE store = $1"
_SAVE_TALLY: Final = "UPDATE transcripts SET tallied = $2, tally = $3 WHERE id = $1"
_OF_SESSIONS: Final = """
SELECT id, size, file FROM transcripts WHERE store = $1 AND file = $2
UNION SELECT id, size, file FROM json_array_elements_text($3) session, transcripts
    WHERE store = $1 AND file >= session AND file < session || '/' AND file NOT LIKE '%/%'
"""


async def usage(database: Database, store: str, file: str | None = None) -> UsageTotals:
    """Of one transcript, or of a folder with its archives. Only bytes that no node has counted yet are read."""
    tallies, after = [], 0
    while found := await (
        database.ask(f"{_TALLIES} AND id > $2 ORDER BY id LIMIT {_PAGE}", store, after)
        if file is None
        else database.ask(f"{_TALLIES} AND id > $2 AND file = $3", store, after, file)
    ):
        await trio.lowlevel.checkpoint()
        for after, size, name, tallied, tally in found:
            if not is_transcript_name(name):
                continue
            if tallied < size:
                count = partial(extend_tally, offset=tallied, earlier=tally)
                tallied, tally = await transcripts.read(database.ask, Stored(after, size), count)
                await database.ask(_SAVE_TALLY, after, tallied, tally)
            tallies.append(tally)
    return await trio.to_thread.run_sync(sum_tallies, filter(None, tallies))


async def mirror(database: Database, root: Path, row: SessionRow, place: Place) -> Path:
    """A folder under `root` with copies of a session's transcript and of those from before its resets."""
    family = row.stored.get("usageFamilySessionIds")
    earlier = list(filter(is_session_id, family)) if isinstance(family, list) else []
    folder = root / hashlib.sha256(row.key.encode()).hexdigest()[:32]
    found = await database.ask(_OF_SESSIONS, *place, encode(earlier).decode())
    await on_disk(_keep_only, folder, {folder / name for *_, name in found})
    for its_id, size, name in found:
        await transcripts.read(database.ask, Stored(its_id, size), partial(_extend_file, folder / name))
    return folder


def _keep_only(folder: Path, files: set[Path]) -> None:
    disk.make_folder(folder)
    os.utime(folder)  # One that has not been used for a day is removed.
    for path in folder.rglob("*"):
        if path.is_file() and path not in files:
            path.unlink()


def _extend_file(path: Path, source: Source) -> None:
    disk.make_folder(path.parent)
    with disk.opened(path, os.O_WRONLY) as fd:
        for offset in range(os.lseek(fd, 0, os.SEEK_END), source.size, READ_BYTES):
            disk.write(fd, source.read(offset, min(READ_BYTES, source.size - offset)))
