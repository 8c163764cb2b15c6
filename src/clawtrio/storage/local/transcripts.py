"""The transcripts that sessions have, with what their resets archived. Everything here blocks."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path

import msgspec

from clawtrio.storage.local.listing import of_agents
from clawtrio.storage.local.paths import StorePlace, locate
from clawtrio.storage.owners import Names, Owners, session_id_of
from clawtrio.storage.rows import SessionRow, earlier_ids
from clawtrio.transcript.usage import find_transcripts


def of_row(folder: Path, row: SessionRow) -> dict[str, str]:
    """As `Storage.transcripts_of`."""
    ids, owners = set(earlier_ids(row.stored)) - {row.session_id}, Owners([(row.key, row.stored)])
    named = ((session_id_of(path), path) for path in (_files(folder) if ids else ()) if owners.of(path))
    earlier = {its_id: path for its_id, path in named if its_id in ids}
    return earlier | ({row.session_id: str(path)} if (path := locate(folder, row)) else {})


def owners_by_folder(
    db: sqlite3.Connection, places: Sequence[StorePlace], default_agent: str
) -> list[tuple[Path, Owners]]:
    decode = msgspec.json.Decoder(dict[str, Names]).decode

    def owners(place: StorePlace) -> Owners:
        rows = db.execute(f"SELECT key, member FROM sessions WHERE {of_agents([place], default_agent)}")
        return Owners((key, names) for key, member in rows for names in decode(b"{%b}" % member).values())

    return [(place.path.parent, owners(place)) for place in places]


def owned(folders: Sequence[tuple[Path, Owners]]) -> dict[str, str]:
    """As `Storage.transcripts`."""
    return {path: key for folder, owners in folders for path in _files(folder) if (key := owners.of(path))}


def _files(folder: Path) -> list[str]:
    """A link could lead anywhere."""
    found = find_transcripts(Path(os.path.realpath(folder))) if folder.is_dir() else ()
    return [entry.path for entry in found if not entry.is_symlink()]
