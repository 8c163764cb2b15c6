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

MIRRORS: Final = "cache/transcripts"
_PAGE: Final = 500
_TALLIES: Final = "SELECT id, size, file, tallied, tally FROM transcripts WHERE store = $1"
_SAVE_TALLY: Final = "UPDATE transcripts SET tallied = $2, tally = $3 WHERE id = $1"
_OF_SESSIONS: Final = """
SELECT id, size, file FROM transcripts WHERE store = $1 AND file = $2
UNION SELECT id, size, file FROM json_array_elements_text($3) session, transcripts
    WHERE store = $1 AND file >= session AND file < session || '/' AND file NOT LIKE '%/%'
"""


async def usage(database: Database, store: str, file: str | None = None) -> UsageTotals:
    found = await tallies(database, store, file)
    return await trio.to_thread.run_sync(sum_tallies, (tally for _, tally in found))


async def tallies(database: Database, store: str, file: str | None = None) -> list[tuple[str, bytes]]:
    """Of one transcript, or of a folder with its archives. Only bytes that no node has counted yet are read."""
    named, after = [], 0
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
                tally = await transcripts.read(database.ask, Stored(after, size), count)
                await database.ask(_SAVE_TALLY, after, size, tally)
            if tally:
                named.append((name, tally))
    return named


async def mirror(database: Database, root: Path, row: SessionRow, place: Place) -> Path:
    """A folder under `root` with copies of a session's transcript and of those from before its resets."""
    family = row.stored.get("usageFamilySessionIds")
    earlier = list(filter(is_session_id, family)) if isinstance(family, list) else []
    found = await database.ask(_OF_SESSIONS, *place, encode(earlier).decode())
    # An upgrade of its format gives a name other bytes and another id, and then the old copy must not be extended.
    current = [its_id for its_id, _, name in found if name == place.file]
    folder = root / hashlib.sha256(encode([row.key, current])).hexdigest()[:32]
    return await _fill(database, folder, {folder / name: Stored(its_id, size) for its_id, size, name in found})


async def mirror_all(database: Database, root: Path) -> Path:
    found, folder = await database.ask("SELECT id, size, file FROM transcripts"), root / "all"
    return await _fill(
        database, folder, {folder / f"{at}/{Path(name).name}": Stored(at, size) for at, size, name in found}
    )


async def _fill(database: Database, folder: Path, files: dict[Path, Stored]) -> Path:
    for path in await on_disk(_keep_only, folder, files):
        await transcripts.read(database.ask, files[path], partial(_extend_file, path))
    return folder


def _keep_only(folder: Path, files: dict[Path, Stored]) -> list[Path]:
    """Returns the files that are behind."""
    disk.make_folder(folder)
    os.utime(folder)  # One that has not been used for a day is removed.
    for path in folder.rglob("*"):
        if path.is_file() and path not in files:
            path.unlink()
    return [path for path, stored in files.items() if not path.exists() or path.stat().st_size < stored.size]


def _extend_file(path: Path, source: Source) -> None:
    disk.make_folder(path.parent)
    with disk.opened(path, os.O_WRONLY) as fd:
        for offset in range(os.lseek(fd, 0, os.SEEK_END), source.size, READ_BYTES):
            disk.write(fd, source.read(offset, min(READ_BYTES, source.size - offset)))
