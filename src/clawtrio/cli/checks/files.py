"""Damaged stores and transcripts, and transcripts that no session has."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from clawtrio.cli.checks.finding import Finding
from clawtrio.clock import iso_time, system_clock
from clawtrio.config.resolved import Config
from clawtrio.errors import ClawtrioError, StorageError, TranscriptError
from clawtrio.storage.local import disk
from clawtrio.storage.local.offline import read_only_journal, read_only_rows, transcript_path
from clawtrio.storage.local.paths import session_folders
from clawtrio.storage.rows import RowQuery
from clawtrio.transcript import lenient_json
from clawtrio.transcript.branch import read_branch
from clawtrio.transcript.file import copy_line
from clawtrio.transcript.scanner import DAMAGED, ENTRY_KINDS, MAX_LINE_BYTES, Line, lines_from
from clawtrio.transcript.source import Source, open_source
from clawtrio.transcript.tree import Tree
from clawtrio.transcript.usage import find_transcripts


def check_stores(config: Config) -> Iterator[Finding]:
    """Opening the storage mends what this finds."""
    try:
        with read_only_journal(config) as journal:
            if (verdict := journal.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise StorageError(f"The journal in {config.own_dir} is damaged: {verdict}")
    except StorageError as error:
        yield Finding("error", "store", str(error).removesuffix(" See `clawtrio doctor`."))
    try:
        read_only_rows(config, RowQuery(limit=1))
    except ClawtrioError as error:
        yield Finding("error", "store" if isinstance(error, StorageError) else "layout", str(error))


def check_transcripts(config: Config, on_progress: Callable[[int, int], None]) -> Iterator[Finding]:
    rows, in_use = read_only_rows(config, RowQuery()).rows, set()
    for done, row in enumerate(rows):
        on_progress(done, len(rows))
        if (path := transcript_path(config, row)) is None:
            if row.total_tokens:
                yield Finding(
                    "warning", "missing", f"The transcript of {row.key} is gone. It goes on without its past."
                )
        elif path not in in_use:
            in_use.add(path)
            yield from _check_lines(path)
    # A store may also hold the sessions of an agent that is not in the config at present.
    stores = {agent.store_path for agent in config.agents_by_id.values() if agent.store_path.exists()}
    named = {word for store in stores for word in re.findall(r"[\w.%-]{8,}", store.read_text("utf-8", "replace"))}
    for folder in session_folders(config):
        for path in map(Path, find_transcripts(folder)):
            is_named = path.name in named or path.stem in named or path.resolve() in in_use
            if path.parent == folder and path.suffix == ".jsonl" and not is_named:
                yield Finding("note", "orphan", f"No session has the transcript {path}.", partial(_archive, path))


def _check_lines(path: Path) -> Iterator[Finding]:
    try:
        with open_source(path) as source:
            lines = enumerate(lines_from(source), 1)
            unread = [(number, line.is_too_long) for number, line in lines if line.kind == DAMAGED]
    except TranscriptError as error:
        yield Finding("error", "unreadable", str(error))
        return
    for number in (number for number, is_too_long in unread if is_too_long):
        yield Finding("note", "long", f"Line {number} of {path} is over {MAX_LINE_BYTES >> 20} MiB, and is not read.")
    if damaged := [number for number, is_too_long in unread if not is_too_long]:
        more = f" and {len(damaged) - 1:,} more" if len(damaged) > 1 else ""
        yield Finding("warning", "damaged", f"{path} is damaged at line {damaged[0]}{more}.", partial(_mend, path))


def _archive(path: Path) -> str:
    return f"It is now the archive {disk.archive(path, 'deleted', system_clock()).name}."


def _mend(path: Path) -> str:
    with open_source(path) as source:
        context, draft = read_branch(source).items, disk.write_draft(path, _sound_lines(source))
    with open_source(draft) as mended:
        is_same = [item.entry_id for item in read_branch(mended).items] == [item.entry_id for item in context]
    if not is_same:
        disk.remove(draft)
        raise TranscriptError("Taking the lines out would change the conversation. clawtrio reads past them.")
    disk.back_up(path, backup := disk.archive_name(path, "bak", system_clock()))
    disk.put_in_place(draft, path)
    return f"The original is {backup.name}."


def _sound_lines(source: Source) -> Iterator[bytes]:
    """A damaged line that is an entry's parent gives way to an empty entry, so that other readers get past it too."""
    tree, stand_ins, is_after_damage = Tree(source), dict[int, Line](), False
    lost_ids: dict[int, str] = {}
    for line in lines_from(source):
        is_after_damage |= line.kind == DAMAGED
        parent = tree.parent(line) if is_after_damage and line.kind in ENTRY_KINDS else None
        if parent and parent.kind == DAMAGED and line.parent_id:
            stand_ins[parent.start], lost_ids[parent.start] = parent, line.parent_id
    for line in lines_from(source):
        if line.kind != DAMAGED or line.is_too_long:  # That may be a sound entry, which other programs read.
            yield from copy_line(source, line)
        elif line.start in stand_ins:
            above = next((each for each in tree.path(stand_ins[line.start]) if each.kind != DAMAGED), None)
            place = {"id": lost_ids[line.start], "parentId": above and above.id, "timestamp": iso_time(system_clock())}
            yield lenient_json.encode({"type": "custom", **place, "customType": "clawtrio.lost-entry"}) + b"\n"
