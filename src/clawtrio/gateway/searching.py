"""Finding what was said, in the index that `clawtrio sessions search` uses too. Everything here blocks."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Final

from clawtrio.config.resolved import Config
from clawtrio.context.silence import visible_text
from clawtrio.gateway.protocol import Json
from clawtrio.gateway.transcripts import session_id_of
from clawtrio.gateway.views import MAX_SHOWN_CHARS, stored_message_view
from clawtrio.tools.memory.index import Hit, SearchIndex
from clawtrio.transcript.source import open_source
from clawtrio.transcript.texts import read_texts
from clawtrio.transcript.usage import find_transcripts

NEIGHBOURS: Final = 3
_FILES_A_STEP: Final = 500
_LARGE_BYTES: Final = 8 * 2**20


def transcripts(config: Config) -> dict[Path, int]:
    """Their sizes, the latest first. What a reset has archived is among them, and what was deleted is not."""
    if config.own.database.url:
        from clawtrio.storage.postgres.offline import copy_of_all

        folders = {copy_of_all(config)}
    else:
        folders = {agent.sessions_dir.resolve() for agent in config.agents_by_id.values()}
    found = []
    for entry in (entry for folder in folders if folder.is_dir() for entry in find_transcripts(folder)):
        with suppress(FileNotFoundError):  # A session can be reset at any moment.
            if ".jsonl.deleted." not in entry.name:
                found.append((entry.stat().st_mtime, entry.path, entry.stat().st_size))
    return {Path(path): size for _, path, size in sorted(found, reverse=True)}


class Finder:
    def __init__(self, config: Config) -> None:
        self._index = SearchIndex(config.own_dir / "cache")
        self._indexed: dict[Path, int] = {}

    def begin(self, files: dict[Path, int]) -> list[Path]:
        """Those that have changed since they were indexed. Large ones come last, so as to hold up no others."""
        self._indexed = {file: size for file, size in self._indexed.items() if files.get(file) == size}
        behind = [file for file in files if file not in self._indexed]
        return sorted(behind, key=lambda file: files[file] > _LARGE_BYTES)

    def index_some(self, behind: list[Path], sizes: dict[Path, int]) -> list[Path]:
        """A few megabytes of work. Returns the files that are still behind."""
        step = [file for file in behind[:_FILES_A_STEP] if sizes[file] <= _LARGE_BYTES] or behind[:1]
        if not self._index.catch_up(step):
            return behind
        self._indexed.update((file, sizes[file]) for file in step)
        return behind[len(step) :]

    def search(self, query: str, limit: int) -> list[Hit]:
        """In the files that have been indexed."""
        hits = self._index.search(query, list(self._indexed), limit)
        return [hit for hit in hits if hit.role != "assistant" or visible_text(hit.excerpt)]

    def around(self, files: Iterable[Path], session_id: str, entry_id: str) -> list[Json]:
        """A message and its neighbours in the file, without what tools printed. Empty if it is not there."""
        for file in files:
            is_its = session_id_of(file.name) == session_id
            if is_its and (offset := self._index.offset_before(file, entry_id, NEIGHBOURS)) is not None:
                break
        else:
            return []
        with open_source(file) as source:
            rows = list(islice((row for row in read_texts(source, offset) if row.text), 2 * NEIGHBOURS + 1))
        views = []
        for row in rows:
            text = visible_text(row.text) if row.role == "assistant" else row.text
            if text and (row.role != "toolResult" or row.entry_id == entry_id):
                message = {"role": row.role, "content": text, "timestamp": row.timestamp}
                views.append(stored_message_view(row.entry_id, message, MAX_SHOWN_CHARS, False))
        return views
