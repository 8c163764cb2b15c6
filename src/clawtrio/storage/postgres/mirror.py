"""Copies of transcripts on this machine, for the search index and for exports."""

from __future__ import annotations

import os
import shutil
from functools import partial
from pathlib import Path
from typing import Final

import msgspec
import trio

from clawtrio.storage.local import disk
from clawtrio.storage.local.threads import on_disk
from clawtrio.storage.local.turns import encode
from clawtrio.storage.owners import Names, Owners, session_id_of
from clawtrio.storage.postgres import transcripts
from clawtrio.storage.postgres.database import Database, Rows
from clawtrio.storage.postgres.sessions import Folders
from clawtrio.storage.postgres.transcripts import READ_BYTES, Stored
from clawtrio.storage.rows import SessionRow, earlier_ids, is_session_id
from clawtrio.transcript.source import Source
from clawtrio.transcript.usage import is_transcript_name

_OF_SESSION: Final = """
SELECT id, size, file FROM transcripts WHERE store = $1 AND file = $2
UNION SELECT id, size, file FROM json_array_elements_text($3) session, transcripts
    WHERE store = $1 AND file >= session AND file < session || '/' AND file NOT LIKE '%/%'
"""
_ROWS: Final = "SELECT store, key, body FROM sessions WHERE agent = ANY (string_to_array($1, ' '))"


class Mirror:
    """A copy is `<the transcript's id>/<its name>`. Under one id the bytes only grow, and only the name changes."""

    def __init__(self, database: Database, folders: Folders) -> None:
        self._ask, self._folders, self._lock = database.ask, folders, trio.Lock()
        self._root = str(folders.config.own_dir / "cache/transcripts")

    async def of_row(self, row: SessionRow) -> dict[str, str]:
        """As `Storage.transcripts_of`."""
        place, owners = self._folders.place(row), Owners([(row.key, row.stored)])
        ids = set(filter(is_session_id, earlier_ids(row.stored))) - {row.session_id}
        found = {}
        async with self._lock:
            for at, size, name in await self._ask(_OF_SESSION, *place, encode(list(ids)).decode()):
                if name == place.file or (is_transcript_name(name) and owners.of(name) and session_id_of(name) in ids):
                    its_id = row.session_id if name == place.file else session_id_of(name)
                    found[its_id] = self._path(at, name), Stored(at, size)
            await self._fill(dict(found.values()))
        return {its_id: path for its_id, (path, _) in found.items()}

    async def of_all(self, *, fill: bool = True) -> dict[str, str]:
        """As `Storage.transcripts`. Any other copy is removed."""
        async with self._lock:
            rows = await self._ask(_ROWS, " ".join(self._folders.config.agent_ids))
            stored = await self._ask("SELECT id, size, file, store FROM transcripts")
            keys, files = await on_disk(self._keep_owned, rows, stored)
            if fill:
                await self._fill(files)
        return keys

    async def remove_deleted(self) -> None:
        if await on_disk(os.path.isdir, self._root):
            await self.of_all(fill=False)

    def _path(self, its_id: int, name: str) -> str:
        return f"{self._root}/{its_id}/{name.rpartition('/')[2]}"

    def _keep_owned(self, rows: Rows, stored: Rows) -> tuple[dict[str, str], dict[str, Stored]]:
        decode = msgspec.json.Decoder(Names).decode
        owners = {
            store: Owners((key, decode(body)) for its_store, key, body in rows if its_store == store)
            for store in {store for *_, store in stored}
        }
        keys, files = {}, {}
        for at, size, name, store in stored:
            if is_transcript_name(name) and (key := owners[store].of(name)):
                path = self._path(at, name)
                keys[path], files[path] = key, Stored(at, size)
        kept = {str(each.id) for each in files.values()}
        for folder in Path(self._root).glob("*"):
            if folder.name not in kept:
                shutil.rmtree(folder, ignore_errors=True)  # A command may be doing the same.
        return keys, files

    async def _fill(self, files: dict[str, Stored]) -> None:
        for path in await on_disk(lambda: [each for each, stored in files.items() if _size(each) < stored.size]):
            await transcripts.read(self._ask, files[path], partial(_extend, Path(path)))


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size  # noqa: PTH116 (making a Path would take longer than this does)
    except FileNotFoundError:
        return -1


def _extend(path: Path, source: Source) -> None:
    try:
        disk.make_folder(path.parent)
        for named_before in path.parent.iterdir():
            named_before.rename(path)
        with disk.opened(path, os.O_WRONLY) as fd:
            for offset in range(os.lseek(fd, 0, os.SEEK_END), source.size, READ_BYTES):
                disk.write(fd, source.read(offset, min(READ_BYTES, source.size - offset)))
    except OSError as error:
        raise disk.refusal(error) from error
