"""A full-text index of notes and transcripts. It blocks, needs no Trio, and may be shared by several processes.

The files are the truth: the index can be deleted or damaged at any time, and is then built again.
"""

from __future__ import annotations

import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Final, TypeVar

import msgspec
from msgspec import Struct

from clawtrio.errors import StorageError, TranscriptError
from clawtrio.jsontext import well_formed
from clawtrio.storage.owners import session_id_of
from clawtrio.storage.search import words
from clawtrio.transcript.source import Source, open_source
from clawtrio.transcript.texts import TextRow, read_texts

T = TypeVar("T")

NOTE: Final = "note"
_STEP_BYTES: Final = 2_000_000
_FILE_BYTES: Final = 4000
"""The least that a changed file counts as, in a step."""
_LARGE_BYTES: Final = 8_000_000
_MAX_NOTE_BYTES: Final = 16_000_000
_MAX_LINE_CHARS: Final = 10_000
_MAX_RANKED: Final = 10_000
"""Of the passages with every term. Those with only some are all ranked, or a common word would crowd out a rare one."""
_SETTLED_S: Final = 2
"""Some file systems give two changes within this time the same date."""
_FILE_NAME: Final = "cache/search-1.sqlite"  # Another schema, or other folding, takes another number.
_SCHEMA: Final = """
PRAGMA synchronous = OFF;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS files (id INTEGER PRIMARY KEY, path TEXT UNIQUE, indexed_to INTEGER, stamp TEXT);
CREATE TABLE IF NOT EXISTS passages (
    id INTEGER PRIMARY KEY, file INTEGER, start INTEGER, entry_id TEXT, role TEXT, time INTEGER, line INTEGER, text TEXT
);
CREATE TABLE IF NOT EXISTS dates (id INTEGER PRIMARY KEY, date TEXT);
CREATE INDEX IF NOT EXISTS passages_in_order ON passages (file, start);
CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5 (
    text, content = '', tokenize = "porter unicode61 remove_diacritics 0 categories 'L* N* Co Mn Mc'"
);
"""
# What tools printed is long and repeats itself, so it counts for less than what was said.
_SEARCH: Final = """
SELECT id, path, entry_id, role, time, line, start FROM (
    SELECT passages.id, files.path, entry_id, role, time, line, start, bm25(words) AS score
    FROM words CROSS JOIN passages ON passages.id = words.rowid CROSS JOIN files ON files.id = file
    WHERE words MATCH ? AND files.path IN (SELECT value FROM json_each(?)) ORDER BY words.rowid DESC LIMIT ?
) ORDER BY score * CASE role WHEN 'toolResult' THEN 0.5 ELSE 1 END, id DESC
"""
_STARTS_UP_TO: Final = """
WITH hit AS (SELECT file, start FROM passages JOIN files ON files.id = file WHERE path = ? AND entry_id = ? LIMIT 1)
SELECT DISTINCT passages.start FROM passages JOIN hit USING (file) WHERE passages.start <= hit.start
ORDER BY 1 DESC LIMIT ?
"""
_ARCHIVED: Final = ".jsonl.reset."
_NOT_DAMAGE: Final = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL)


class Hit(Struct, frozen=True):
    key: str
    """Of the session, or whatever else the index was told that the file is."""
    path: str
    entry_id: str
    """Empty in a note."""
    role: str
    """Of the message, or `NOTE`."""
    timestamp: int
    line: int
    """Where its passage begins in the note or the message."""
    excerpt: str

    @property
    def session_id(self) -> str:
        return session_id_of(self.path)

    @property
    def archived(self) -> bool:
        """Whether it is from before a reset."""
        return _ARCHIVED in self.path


class SearchIndex:
    """The index as it concerns some files, for one search. Failures are `StorageError`.

    `files` gives each path its key. One that ends in `.md` is a note, and any other a transcript.
    """

    def __init__(self, own_dir: Path, files: Mapping[str, str]) -> None:
        self._path, self._files = own_dir / _FILE_NAME, files
        self._behind: list[tuple[str, str | None]] | None = None

    def catch_up(self) -> int:
        """Index a few megabytes of what is new, and return how many files are still behind."""
        return self._using(self._step) if self._files else 0

    def search(self, query: str, limit: int, is_wanted: Callable[[Hit], bool] = lambda hit: True) -> list[Hit]:
        """The best hits, one to a message. It indexes all that is new, unless `catch_up` has been given that job."""
        sought = words.terms(well_formed(query))

        def search(db: sqlite3.Connection) -> list[Hit]:
            self._begin(db)
            return list(islice(filter(is_wanted, _search(db, sought, self._files)), max(limit, 0)))

        return self._using(search) if self._files else []

    def around(self, entry_id: str, count: int) -> list[TextRow]:
        """A message with up to `count` on each side of it in its file. Empty if it is in none of the files."""

        def look_up(db: sqlite3.Connection) -> list[TextRow]:
            self._begin(db)
            for path in self._files:
                if starts := db.execute(_STARTS_UP_TO, (path, entry_id, count + 1)).fetchall():
                    with open_source(path) as source:
                        said = (row for row in read_texts(source, starts[-1][0]) if row.text)
                        return list(islice(said, len(starts) + count))
            return []

        return self._using(look_up)

    def forget_others(self) -> None:
        """Leave no word of a note that is gone, or of a transcript that is not among the files."""
        if self._path.exists():
            self._using(lambda db: _keep_only(db, self._files))

    def _begin(self, db: sqlite3.Connection) -> None:
        if self._behind is None:
            while self._step(db):
                pass

    def _step(self, db: sqlite3.Connection) -> int:
        if self._behind is None:
            self._behind = _behind(db, self._files)
        if self._behind:
            _catch_up(db, self._behind)
        return len(self._behind)

    def _using(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            try:
                return self._attempt(work)
            except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF in _NOT_DAMAGE:
                    raise
                for suffix in ("", "-journal"):
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
                self._behind = None
                return self._attempt(work)
        except (OSError, sqlite3.Error) as error:
            raise StorageError(f"The search index {self._path} cannot be used: {error}") from error

    def _attempt(self, work: Callable[[sqlite3.Connection], T]) -> T:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):  # Closing a file that is there would drop another thread's lock on it.
            self._path.touch(mode=0o600, exist_ok=False)
        with closing(sqlite3.connect(self._path, timeout=30, isolation_level=None)) as db:
            db.executescript(_SCHEMA)
            return work(db)


def wrapped(text: str) -> str:
    """A message with its overlong lines broken, so that all of it can be reached by line number."""
    lines = text.split("\n")
    return "\n".join(
        line[at : at + _MAX_LINE_CHARS] for line in lines for at in range(0, len(line) or 1, _MAX_LINE_CHARS)
    )


def _search(db: sqlite3.Connection, sought: list[str], files: Mapping[str, str]) -> Iterator[Hit]:
    """Passages with every term come first, then those with some."""
    paths, seen = msgspec.json.encode(list(files)).decode(), set()
    for operator, most in (("AND", _MAX_RANKED), ("OR", -1))[: len(sought)]:
        for passage, path, entry_id, role, timestamp, line, start in db.execute(
            _SEARCH, (words.expression(sought, operator), paths, most)
        ):
            if (path, start) not in seen:
                seen.add((path, start))
                [text] = db.execute("SELECT text FROM passages WHERE id = ?", (passage,)).fetchone()
                yield Hit(files[path], path, entry_id, role, timestamp, line, words.excerpt(text, sought))


def _behind(db: sqlite3.Connection, files: Iterable[str]) -> list[tuple[str, str | None]]:
    """The files to open, each with a date that stays as long as the file does, or None if that is not sure.

    The most urgent is the last: the latest of the small ones, which no large one should hold up.
    """
    dates, settled = dict(db.execute("SELECT path, date FROM files JOIN dates USING (id)")), time.time() - _SETTLED_S
    found: list[tuple[bool, float, str, str | None]] = []
    for path in files:
        try:
            status = os.stat(path)  # noqa: PTH116 (making a Path would take longer than this does)
        except OSError:
            found.append((True, settled, path, None))
            continue
        if (date := f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}") != dates.get(path):
            is_small = status.st_size < _LARGE_BYTES
            found.append((is_small, status.st_mtime, path, date if status.st_ctime < settled else None))
    return [(path, date) for _, _, path, date in sorted(found)]


def _catch_up(db: sqlite3.Connection, behind: list[tuple[str, str | None]]) -> None:
    """Takes the files that it finishes off the list."""
    budget = _STEP_BYTES
    with db:
        db.execute("BEGIN IMMEDIATE")
        while behind and budget > 0:
            (path, date), size = behind[-1], 0
            try:
                with open_source(path) as source:
                    size = _catch_up_file(db, path, source, budget)
            except TranscriptError:
                _forget(db, path)
            if size < budget:
                db.execute("INSERT OR REPLACE INTO dates SELECT id, ? FROM files WHERE path = ?", (date, path))
                behind.pop()
            budget -= size and max(size, _FILE_BYTES)


def _keep_only(db: sqlite3.Connection, files: Mapping[str, str]) -> None:
    others = [path for (path,) in db.execute("SELECT path FROM files") if path not in files]
    if not (gone := [path for path in others if not (_is_note(path) and Path(path).exists())]):
        return
    archives = {f"{path.partition(_ARCHIVED)[0]}.jsonl": path for path in files if _ARCHIVED in path}
    with db:
        db.execute("BEGIN IMMEDIATE")
        for path in gone:
            # What a reset has renamed need not be read again.
            db.execute("UPDATE OR IGNORE files SET path = ? WHERE path = ?", (archives.get(path, path), path))
            _forget(db, path)
        if not archives.keys() >= set(gone):
            db.execute("INSERT INTO words (words) VALUES ('optimize')")  # Until now they were only marked as deleted.


def _is_note(path: str) -> bool:
    return path.lower().endswith(".md")


def _catch_up_file(db: sqlite3.Connection, path: str, source: Source, budget: int) -> int:
    """Index what is new in a file, and return its size."""
    is_note = _is_note(path)
    known = db.execute("SELECT id, indexed_to, stamp FROM files WHERE path = ?", (path,)).fetchone()
    if not known or known[2] != _stamp(source, known[1], is_note):
        _forget(db, path)
        known = (db.execute("INSERT INTO files (path) VALUES (?)", (path,)).lastrowid, 0, None)
    file_id, began, stamp = known
    offset = began
    if is_note and stamp is None:
        text = source.read(0, offset := min(source.size, _MAX_NOTE_BYTES)).decode("utf-8-sig", "replace")
        for number, (line, passage) in enumerate(words.passages(text.replace("\r\n", "\n"))):
            _insert(db, (file_id, number, "", NOTE, 0, line), passage)
    elif not is_note:
        for row in read_texts(source, began):
            for line, passage in words.passages(wrapped(row.text)):
                _insert(db, (file_id, offset, row.entry_id, row.role, row.timestamp, line), passage)
            offset = row.offset
            if offset - began >= budget:
                break
    if offset != began or stamp is None:
        stamp = _stamp(source, offset, is_note)
        db.execute("UPDATE files SET indexed_to = ?, stamp = ? WHERE id = ?", (offset, stamp, file_id))
    return int(offset - began)


def _stamp(source: Source, indexed_to: int, is_note: bool) -> str:
    """Changes with what has been indexed: with any edit of a note, and when a transcript is rewritten."""
    if is_note:
        return f"{source.size}:{zlib.crc32(source.read(0, min(source.size, _MAX_NOTE_BYTES)))}"
    if indexed_to > source.size:
        return "cut short"
    edge = min(indexed_to, 512)
    return str(zlib.crc32(source.read(0, edge) + source.read(indexed_to - edge, edge)))


def _insert(db: sqlite3.Connection, place: tuple[object, ...], text: str) -> None:
    rowid = db.execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", (*place, text)).lastrowid
    db.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (rowid, words.indexed_form(text)))


def _forget(db: sqlite3.Connection, path: str) -> None:
    of_file = "FROM passages WHERE file = (SELECT id FROM files WHERE path = ?)"
    rows: Iterator[tuple[int, str]] = db.execute(f"SELECT id, text {of_file}", (path,))
    db.executemany(
        "INSERT INTO words (words, rowid, text) VALUES ('delete', ?, ?)",
        ((rowid, words.indexed_form(text)) for rowid, text in rows),
    )
    db.execute(f"DELETE {of_file}", (path,))
    db.execute("DELETE FROM dates WHERE id = (SELECT id FROM files WHERE path = ?)", (path,))
    db.execute("DELETE FROM files WHERE path = ?", (path,))
