"""What one session can remember: the workspace's notes and its own transcripts. Everything here blocks."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Final

from clawtrio.clock import iso_time
from clawtrio.config.resolved import Config
from clawtrio.errors import ToolError, TranscriptError
from clawtrio.messages import Text
from clawtrio.storage.search.index import NOTE, Hit, SearchIndex, wrapped
from clawtrio.tools.api import Content, ToolContext
from clawtrio.tools.reading import page, show
from clawtrio.tools.workspace import locate, real_path
from clawtrio.transcript.branch import read_branch
from clawtrio.transcript.source import open_source

_NEIGHBOURS: Final = 2
_NEIGHBOUR_CHARS: Final = 1500
_NOTE_NAME: Final = r"(?is:memory\.md|(?-i:memory)/.*\.md)"


class Recall:
    def __init__(self, config: Config, context: ToolContext, transcripts: Mapping[str, str], has_notes: bool) -> None:
        self._config, self._workspace, self._has_notes = config, context.workspace, has_notes
        self._current = transcripts.get(context.row.session_id)
        self._transcripts = {f"sessions/{session_id}": path for session_id, path in transcripts.items()}

    @cached_property
    def _index(self) -> SearchIndex:
        notes = _notes(self._workspace, self._config) if self._has_notes else ()
        named = (*notes, *self._transcripts.items())
        return SearchIndex(self._config.own_dir, {str(path): name for name, path in named})

    def catch_up(self) -> int:
        return self._index.catch_up()

    def search(self, query: str, limit: int) -> str:
        seen = self._in_context()
        hits = self._index.search(query, limit, lambda hit: hit.path != self._current or hit.entry_id not in seen)
        return "\n\n".join(map(_describe, hits)) or "Nothing found. Try other words."

    def get(self, path: str, first: int, count: int) -> Content:
        name, _, entry_id = path.rpartition("#")
        if name in self._transcripts:
            return (Text(self._message(name, entry_id, first, count)),)
        name = os.path.relpath(self._workspace / path, self._workspace)
        if not (note := _note(self._workspace, name, self._config)):
            raise ToolError(f"There is no {path}. Give MEMORY.md, a note under memory/ or a path from memory_search.")
        return show(note, first, count, self._config.secret_values, resume_by="from")

    def _in_context(self) -> set[str]:
        """What the model can see anyway, such as the question that it is answering."""
        if self._current:
            with suppress(TranscriptError), open_source(self._current) as source:
                return {item.entry_id for item in read_branch(source).items}
        return set()

    def _message(self, name: str, entry_id: str, first: int, count: int) -> str:
        index = SearchIndex(self._config.own_dir, {self._transcripts[name]: name})
        if not (rows := index.around(entry_id, _NEIGHBOURS)):
            raise ToolError(f"That conversation has no message {entry_id}.")
        parts = []
        for row in rows:
            if row.entry_id == entry_id:
                text = page(io.StringIO(wrapped(row.text)), first, count, "from")
            else:
                text = row.text[:_NEIGHBOUR_CHARS] + "…" * (len(row.text) > _NEIGHBOUR_CHARS)
            parts.append(f"#{row.entry_id} {_who_and_when(row.role, row.timestamp)}\n{text}")
        return "\n\n".join(parts)


def _note(workspace: Path, name: str, config: Config) -> Path | None:
    """The real path of a note, from its name in the workspace."""
    with suppress(ToolError):
        target = locate(workspace, name, config)
        is_note = re.fullmatch(_NOTE_NAME, name) and target.suffix.lower() == ".md" and str(target).isprintable()
        return target if is_note and target.is_file() else None
    return None


def _notes(workspace: Path, config: Config) -> Iterator[tuple[str, Path]]:
    """Following a path is slow, so it is done once a folder, and again only for a file that could lead elsewhere."""
    private_names = {real_path(path).name.lower() for path in config.private_paths}
    doubtful = [path.name for path in workspace.glob("[Mm][Ee][Mm][Oo][Rr][Yy].[Mm][Dd]")]
    folders = ["memory"]
    while folders:
        folder = folders.pop()
        with suppress(ToolError, OSError), os.scandir(real := locate(workspace, folder, config)) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                name = f"{folder}/{entry.name}"
                if entry.is_dir(follow_symlinks=False):
                    folders.append(name)
                elif entry.is_symlink() or entry.name.lower() in private_names:
                    doubtful.append(name)
                elif name.lower().endswith(".md") and entry.path.isprintable() and entry.is_file():
                    yield name, real / entry.name
    yield from ((name, note) for name in doubtful if (note := _note(workspace, name, config)))


def _describe(hit: Hit) -> str:
    if hit.role == NOTE:
        return f"{hit.key} (from line {hit.line})\n{hit.excerpt}"
    where = f", from line {hit.line}" if hit.line > 1 else ""
    return f"{hit.key}#{hit.entry_id} {_who_and_when(hit.role, hit.timestamp, where)}\n{hit.excerpt}"


def _who_and_when(role: str, timestamp: int, more: str = "") -> str:
    when = f", {iso_time(timestamp)[:16]}Z" if 0 < timestamp < 10**14 else ""
    return f"({role}{when}{more})"
