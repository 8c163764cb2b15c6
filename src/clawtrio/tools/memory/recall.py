"""What one session can remember: the workspace's notes and its own transcripts. Everything here blocks."""

from __future__ import annotations

import io
import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Final

from clawtrio.clock import iso_time
from clawtrio.config.resolved import Config
from clawtrio.errors import ToolError, TranscriptError
from clawtrio.messages import Text
from clawtrio.storage.local import paths
from clawtrio.storage.rows import SessionRow
from clawtrio.tools.api import Content, ToolContext
from clawtrio.tools.memory.index import NOTE, Hit, SearchIndex, wrapped
from clawtrio.tools.reading import page, show
from clawtrio.tools.workspace import locate
from clawtrio.transcript.branch import read_branch
from clawtrio.transcript.source import open_source
from clawtrio.transcript.texts import TextRow, read_texts

_NEIGHBOURS: Final = 2
_NEIGHBOUR_CHARS: Final = 1500
_TRANSCRIPT_NAME: Final = r"(?:\d{4}-[\dTZ-]+_)?(.+?)(?:-topic-.*)?\.jsonl(?:\.reset\..+)?"


class Recall:
    def __init__(self, config: Config, context: ToolContext, corpus: str, folder: Path) -> None:
        self._index = SearchIndex(config.own_dir / "cache")
        self._workspace = context.workspace
        row = context.row
        self._current = None if corpus == "memory" else paths.locate(folder, row)
        self._files = {} if corpus == "sessions" else _notes(context.workspace, config)
        if corpus != "memory":
            self._files |= _earlier_transcripts(folder, row)
        if self._current:
            self._files[f"sessions/{row.session_id}"] = self._current

    def catch_up(self) -> bool:
        return self._index.catch_up(list(self._files.values()))

    def search(self, query: str, limit: int) -> str:
        names = {file: name for name, file in self._files.items()}
        hits = self._index.search(query, list(names), limit, skip=self._in_context())
        return "\n\n".join(_describe(hit, names[hit.path]) for hit in hits) or "Nothing found. Try other words."

    def get(self, path: str, first: int, count: int) -> Content:
        name, _, entry_id = path.rpartition("#")
        if name.startswith("sessions/") and name in self._files:
            return (Text(self._message(self._files[name], entry_id, first, count)),)
        name = os.path.relpath(self._workspace / path, self._workspace)
        if name.startswith("sessions/") or name not in self._files:
            raise ToolError(f"There is no {path}. Give MEMORY.md, a note under memory/ or a path from memory_search.")
        return show(self._files[name], first, count, resume_by="from")

    def _in_context(self) -> set[tuple[Path, str]]:
        """What the model can see anyway, such as the question that it is answering."""
        if self._current:
            with suppress(TranscriptError), open_source(self._current) as source:
                return {(self._current, item.entry_id) for item in read_branch(source).items}
        return set()

    def _message(self, file: Path, entry_id: str, first: int, count: int) -> str:
        rows: list[TextRow] = []
        if (offset := self._index.offset_before(file, entry_id, _NEIGHBOURS)) is not None:
            with open_source(file) as source:
                rows = list(islice((row for row in read_texts(source, offset) if row.text), 2 * _NEIGHBOURS + 1))
        if (at := next((at for at, row in enumerate(rows) if row.entry_id == entry_id), None)) is None:
            raise ToolError(f"That conversation has no message {entry_id}.")
        parts = []
        for row in rows[: at + _NEIGHBOURS + 1]:
            if row is rows[at]:
                text = page(io.StringIO(wrapped(row.text)), first, count, "from")
            else:
                text = row.text[:_NEIGHBOUR_CHARS] + "…" * (len(row.text) > _NEIGHBOUR_CHARS)
            parts.append(f"#{row.entry_id} {_who_and_when(row.role, row.timestamp)}\n{text}")
        return "\n\n".join(parts)


def _notes(workspace: Path, config: Config) -> dict[str, Path]:
    """The real paths of the notes, by their names in the workspace."""
    found = [*workspace.glob("[Mm][Ee][Mm][Oo][Rr][Yy].[Mm][Dd]"), *(workspace / "memory").rglob("*.[Mm][Dd]")]
    notes = {}
    for name in sorted(str(path.relative_to(workspace)) for path in found):
        with suppress(ToolError):
            target = locate(workspace, name, config)
            if target.suffix.lower() == ".md" and str(target).isprintable() and target.is_file():
                notes[name] = target
    return notes


def _earlier_transcripts(folder: Path, row: SessionRow) -> dict[str, Path]:
    """The transcripts that this session key had before its resets."""
    family = row.stored.get("usageFamilySessionIds")
    ids = {each for each in family if isinstance(each, str)} - {row.session_id} if isinstance(family, list) else set()
    if not ids or not folder.is_dir():
        return {}
    with os.scandir(folder.resolve()) as entries:
        names = sorted(entry.path for entry in entries if entry.is_file(follow_symlinks=False))
    named = ((re.fullmatch(_TRANSCRIPT_NAME, name.rpartition("/")[2]), name) for name in names)
    return {f"sessions/{found[1]}": Path(name) for found, name in named if found and found[1] in ids}


def _describe(hit: Hit, name: str) -> str:
    if hit.role == NOTE:
        return f"{name} (from line {hit.line})\n{hit.excerpt}"
    where = f", from line {hit.line}" if hit.line > 1 else ""
    return f"{name}#{hit.entry_id} {_who_and_when(hit.role, hit.timestamp, where)}\n{hit.excerpt}"


def _who_and_when(role: str, timestamp: int, more: str = "") -> str:
    when = f", {iso_time(timestamp)[:16]}Z" if 0 < timestamp < 10**14 else ""
    return f"({role}{when}{more})"
