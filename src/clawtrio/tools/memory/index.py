"""A full-text index of notes and transcripts. It blocks, needs no Trio, and may be shared by several processes.

The files are the truth: the index can be deleted or damaged at any time, and is then built again.
"""

from __future__ import annotations

import sqlite3
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Final, TypeVar

import msgspec
from msgspec import Struct

from clawtrio.errors import StorageError, TranscriptError
from clawtrio.jsontext import well_formed
from clawtrio.tools.memory import words
from clawtrio.transcript.source import Source, open_source
from clawtrio.transcript.texts import read_texts

T = TypeVar("T")

NOTE: Final = "note"
_STEP_BYTES: Final = 2_000_000
_MAX_NOTE_BYTES: Final = 16_000_000
_MAX_LINE_CHARS: Final = 10_000
_SETTLED_S: Final = 2
"""Some file systems give two changes within this time the same date."""
_FILE_NAME: Final = "search-1.sqlite"  # Another schema, or other folding, takes another number.
_SCHEMA: Final = """
PRAGMA synchronous = OFF;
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
SELECT passages.id, files.path, entry_id, role, time, line, start
FROM words CROSS JOIN passages ON passages.id = words.rowid CROSS JOIN files ON files.id = file
WHERE words MATCH ? AND files.path IN (SELECT value FROM json_each(?))
ORDER BY bm25(words) * CASE role WHEN 'toolResult' THEN 0.5 ELSE 1 END, passages.id DESC
"""
_NOT_DAMAGE: Final = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL)


class Hit(Struct, frozen=True):
    path: Path
    entry_id: str
    """Empty in a note."""
    role: str
    """Of the message, or `NOTE`."""
    timestamp: int
    line: int
    """Where its passage begins in the note or the message."""
    excerpt: str


class SearchIndex:
    """A file whose name ends in `.md` is a note, and any other a transcript. Failures are `StorageError`."""

    def __init__(self, cache_dir: Path) -> None:
        self._path = cache_dir / _FILE_NAME

    def catch_up(self, files: Sequence[Path]) -> bool:
        """Index a few megabytes of what is new, and tell whether that was all of it."""
        return self._using(lambda db: _catch_up(db, files))

    def search(
        self, query: str, files: Sequence[Path], limit: int, skip: Collection[tuple[Path, str]] = ()
    ) -> list[Hit]:
        """The best hits in these files, one to a message. `skip` names entries, by file and id, to leave out."""
        sought = words.terms(well_formed(query))

        def search(db: sqlite3.Connection) -> list[Hit]:
            while not _catch_up(db, files):
                pass
            return _search(db, sought, files, limit, skip)

        return self._using(search) if sought and limit > 0 else []

    def offset_before(self, file: Path, entry_id: str, count: int) -> int | None:
        """Where to start reading a transcript so as to meet up to `count` messages and then this entry."""

        def look_up(db: sqlite3.Connection) -> int | None:
            while not _catch_up(db, [file]):
                pass
            starts = db.execute(
                """WITH hit AS (SELECT file, start FROM passages JOIN files ON files.id = file
                                WHERE path = ? AND entry_id = ? LIMIT 1)
                   SELECT DISTINCT passages.start FROM passages JOIN hit USING (file)
                   WHERE passages.start <= hit.start ORDER BY 1 DESC LIMIT ?""",
                (str(file), entry_id, count + 1),
            ).fetchall()
            return int(starts[-1][0]) if starts else None

        return self._using(look_up)

    def _using(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            try:
                return self._attempt(work)
            except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF in _NOT_DAMAGE:
                    raise
                for suffix in ("", "-journal"):
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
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


def _search(
    db: sqlite3.Connection, sought: list[str], files: Sequence[Path], limit: int, skip: Collection[tuple[Path, str]]
) -> list[Hit]:
    """Passages with every term come first, then those with some."""
    paths = msgspec.json.encode([str(file) for file in files]).decode()
    hits: dict[tuple[str, int], Hit] = {}
    for operator in ("AND", "OR")[: len(sought)]:
        for passage, path, entry_id, role, timestamp, line, start in db.execute(
            _SEARCH, (words.expression(sought, operator), paths)
        ):
            if (path, start) not in hits and (Path(path), entry_id) not in skip:
                [text] = db.execute("SELECT text FROM passages WHERE id = ?", (passage,)).fetchone()
                hits[path, start] = Hit(Path(path), entry_id, role, timestamp, line, words.excerpt(text, sought))
            if len(hits) == limit:
                return list(hits.values())
    return list(hits.values())


def _catch_up(db: sqlite3.Connection, files: Sequence[Path]) -> bool:
    budget = _STEP_BYTES
    with db:
        db.execute("BEGIN IMMEDIATE")
        dates = dict(db.execute("SELECT path, date FROM files JOIN dates USING (id)"))
        for file in files:
            if (date := _date(file)) and date == dates.get(str(file)):
                continue
            try:
                with open_source(file) as source:
                    budget -= _catch_up_file(db, file, source, budget)
                if date and budget > 0:
                    db.execute("INSERT OR REPLACE INTO dates SELECT id, ? FROM files WHERE path = ?", (date, str(file)))
            except TranscriptError:
                _forget(db, str(file))
            if budget <= 0:
                return False
        if budget < _STEP_BYTES:  # The words of a deleted file should not outlast it for long.
            for (path,) in db.execute("SELECT path FROM files").fetchall():
                if not Path(path).exists():
                    _forget(db, path)
    return True


def _catch_up_file(db: sqlite3.Connection, file: Path, source: Source, budget: int) -> int:
    """Index what is new in a file, and return its size."""
    is_note = file.suffix.lower() == ".md"
    known = db.execute("SELECT id, indexed_to, stamp FROM files WHERE path = ?", (str(file),)).fetchone()
    if not known or known[2] != _stamp(source, known[1], is_note):
        _forget(db, str(file))
        known = (db.execute("INSERT INTO files (path) VALUES (?)", (str(file),)).lastrowid, 0, None)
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


def _date(file: Path) -> str | None:
    """While this stays the same, so does the file, which then need not be opened. None if that is not sure."""
    try:
        status = file.stat()
    except OSError:
        return None
    is_settled = time.time() - status.st_ctime > _SETTLED_S
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}" if is_settled else None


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
